#include "server/status.h"

#include <cstdio>

#include "common/flags.h"
#include "embed/message.h"
#include "server/admission.h"
#include "server/message.h"
#include "server/token.h"

namespace scriptoptim::server {
namespace {

constexpr std::chrono::seconds kStatusPatience{20};
constexpr size_t kLongestDescription = 1 << 28;

std::string description_at(const Address& address, std::string token) {
  const auto socket = Socket::connect(address, kStatusPatience);
  if (token.empty()) token = find_token(socket->peer(), kStatusPatience);
  socket->write_line(c10::str("scriptoptim ", kProtocol, " ", token));
  const std::string verdict = receive_line(*socket);
  if (verdict.starts_with("error ")) throw std::runtime_error(verdict.substr(verdict.find(' ') + 1));
  // No server admits a caller with no token.
  if (verdict != "ok" || token.empty())
    throw std::runtime_error("it does not answer as scriptoptim-run does");
  Outgoing({"describe", c10::ivalue::Tuple::create(std::vector<c10::IValue>())}).send(*socket);
  const Message answer = receive(*socket, kLongestDescription);
  std::string text = answer.value().toStringRef();
  if (!answer.name.empty()) throw std::runtime_error(text);
  return text;
}

}  // namespace

int status(const std::vector<std::string>& args) {
  const Flags flags(args, "HOST:PORT", {"--token-file"});
  const Address address = Address::parse(flags.file());
  const std::string token = flags.has("--token-file") ? read_token(flags.required("--token-file")) : "";
  const std::string description = with_plain_errors([&] { return description_at(address, token); },
                                                    "cannot ask the server at " + flags.file() + ": ");
  std::puts(description.c_str());
  return 0;
}

}  // namespace scriptoptim::server
