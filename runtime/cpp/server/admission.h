// The port that --listen names. Until a connection has given the token, it gets one line read and no thread.
//
//   trainer: "scriptoptim VERSION TOKEN_IN_HEX"
//   server:  "ok", after which both speak as in message.h, or "error REASON"
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/socket.h"

namespace scriptoptim::server {

inline constexpr char kProtocol[] = "2";

// Hands each connection that gives `token` to `admit`, until a signal asks the process to stop. It also
// attends to `token_desk`, unless that is null; see token.h.
void admit_trainers(const Socket& listener, const std::string& token, const Socket* token_desk,
                    const std::function<void(std::shared_ptr<Socket>)>& admit);

}  // namespace scriptoptim::server
