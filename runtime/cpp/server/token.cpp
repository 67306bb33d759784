#include "server/token.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>

#include "common/input_error.h"

namespace scriptoptim::server {
namespace {

constexpr size_t kMaxTokenBytes = 1024;

std::string hex(const std::string& bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    for (const int digit : {byte >> 4, byte & 15}) text += "0123456789abcdef"[digit];
  }
  return text;
}

Address desk_of(const Address& address) { return Address::abstract("scriptoptim/" + address.str()); }

}  // namespace

std::string read_token(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxTokenBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (file.fail() && !file.eof())
    throw InputError("cannot read --token-file " + path + ": " + strerror(errno));
  text.resize(file.gcount());
  if (text.size() > kMaxTokenBytes) {
    throw InputError("--token-file " + path + " is over " + std::to_string(kMaxTokenBytes) + " bytes long");
  }
  constexpr char kSpace[] = " \t\n\v\f\r";
  const size_t start = text.find_first_not_of(kSpace);
  if (start == text.npos) throw InputError("--token-file " + path + " is empty");
  return hex(text.substr(start, text.find_last_not_of(kSpace) + 1 - start));
}

std::string random_name() {
  std::random_device random;
  std::string bytes(16, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return hex(bytes);
}

bool is_token(const std::string& given, const std::string& token) {
  size_t difference = given.size() ^ token.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ token[i % token.size()];
  return difference == 0;
}

std::shared_ptr<Socket> open_token_desk(const Address& address) { return Socket::listen(desk_of(address)); }

bool tell_token(const Socket& desk, const std::string& token) {
  const auto caller = desk.accept();
  if (caller && caller->peer_is_own_user()) caller->write_line(token);
  return caller != nullptr;
}

std::string find_token(const Address& address, std::chrono::milliseconds patience) {
  std::shared_ptr<Socket> desk;
  try {
    desk = Socket::connect(desk_of(address), patience);
  } catch (const std::runtime_error&) {
    return "";
  }
  return desk->peer_is_own_user() ? receive_line(*desk) : "";
}

std::string receive_line(const Socket& socket) {
  std::string line;
  for (char letter = 0; line.size() < 4 * kMaxTokenBytes; line += letter) {
    iovec block{&letter, 1};
    socket.receive({&block, 1});
    if (letter == '\n') break;
  }
  return line;
}

}  // namespace scriptoptim::server
