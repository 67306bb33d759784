// The port that --listen names. It checks the token, and only then opens a TensorPipe listener for that one
// trainer. TensorPipe cannot listen there itself: one stray connection ends its listener or the process.
//
//   trainer: "scriptoptim VERSION TOKEN_IN_HEX"
//   server:  "ok PORT TICKET", or at any time "error REASON"
//
// This control connection then stays open and silent. Its end is the end of the trainer's membership.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/socket.h"

namespace scriptoptim::server {

// A trainer that has given the token.
class Guest {
 public:
  virtual ~Guest() = default;
  // Opens the trainer's TensorPipe listener, and returns its port.
  virtual int open() = 0;
  virtual bool has_joined() const = 0;
  virtual void close() = 0;
};

// The guest's first call must show `ticket`.
using MakeGuest = std::function<std::shared_ptr<Guest>(std::shared_ptr<Socket> control, std::string ticket)>;

// The token in the file at `path`, as trainers send it. Throws InputError.
std::string read_token(const std::string& path);

// 128 random bits, in hex.
std::string random_name();

// Admits trainers until SIGINT or SIGTERM, then closes them all. An empty `token` admits anyone.
void admit_trainers(const Socket& listener, const std::string& token, const MakeGuest& make_guest);

// Ends a trainer's membership, and tells it why.
void dismiss(const Socket& control, const std::string& reason);

}  // namespace scriptoptim::server
