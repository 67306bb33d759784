// The secret that a trainer shows. It is kept, and sent, in hex.
//
// Without --token-file the server makes one, and tells it to its own user at a "desk": an abstract Unix
// socket named after the address, where the kernel vouches for who is at each end. Unlike a file, that is
// found whatever HOME and TMPDIR are, needs no writable folder, and is gone when the server is killed.
// _client/joining.py is the trainer's side.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "common/socket.h"

namespace scriptoptim::server {

// Throws InputError.
std::string read_token(const std::string& path);

// 128 random bits.
std::string random_name();

// Takes the same time wherever the first difference is.
bool is_token(const std::string& given, const std::string& token);

// For the server at `address`. Throws InputError.
std::shared_ptr<Socket> open_token_desk(const Address& address);

// Answers one caller at `desk`. False if no connection could be taken.
bool tell_token(const Socket& desk, const std::string& token);

// The token that this user's server at `address` has made. Empty if there is no such server.
std::string find_token(const Address& address, std::chrono::milliseconds patience);

// Waits for a line, and returns it without its end. Throws std::runtime_error.
std::string receive_line(const Socket& socket);

}  // namespace scriptoptim::server
