#include "common/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "common/input_error.h"

namespace scriptoptim {
namespace {

void set_option(int descriptor, int level, int name, int value) {
  ::setsockopt(descriptor, level, name, &value, sizeof(value));
}

const sockaddr_in& as_v4(const sockaddr* address) { return *reinterpret_cast<const sockaddr_in*>(address); }
const sockaddr_in6& as_v6(const sockaddr* address) { return *reinterpret_cast<const sockaddr_in6*>(address); }

}  // namespace

Address Address::parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  std::string host = text.substr(0, colon);
  const std::string port = colon == text.npos ? "" : text.substr(colon + 1);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || port.empty() || port.size() > 5 || port.find_first_not_of("0123456789") != port.npos ||
      std::stoi(port) > 65535) {
    throw InputError("the address '" + text + "' must be HOST:PORT, with a port from 0 to 65535");
  }
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), port.c_str(), &hints, &found)) {
    throw InputError("cannot resolve " + text + ": " + ::gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  // So that "localhost" means the same on every machine.
  const addrinfo* v4 = found;
  while (v4 && v4->ai_family != AF_INET) v4 = v4->ai_next;
  const addrinfo& chosen = v4 ? *v4 : *found;
  Address address;
  std::memcpy(address.raw(), chosen.ai_addr, chosen.ai_addrlen);
  address.size_ = chosen.ai_addrlen;
  return address;
}

bool Address::is_loopback() const {
  if (storage_.ss_family == AF_INET) return ntohl(as_v4(raw()).sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  return IN6_IS_ADDR_LOOPBACK(&as_v6(raw()).sin6_addr);
}

std::string Address::str() const {
  return with_port(ntohs(storage_.ss_family == AF_INET ? as_v4(raw()).sin_port : as_v6(raw()).sin6_port));
}

std::string Address::with_port(int port) const {
  char buffer[NI_MAXHOST] = "";
  ::getnameinfo(raw(), size_, buffer, sizeof(buffer), nullptr, 0, NI_NUMERICHOST);
  const std::string host = buffer;
  return (storage_.ss_family == AF_INET6 ? "[" + host + "]" : host) + ":" + std::to_string(port);
}

std::shared_ptr<Socket> Socket::listen(const Address& address) {
  const int family = address.storage_.ss_family;
  const int descriptor = ::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  auto socket = std::make_shared<Socket>(descriptor);
  if (descriptor >= 0) {
    // A restarted server takes its port back at once.
    set_option(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
    if (family == AF_INET6) set_option(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, 1);
    if (::bind(descriptor, address.raw(), address.size_) == 0 && ::listen(descriptor, SOMAXCONN) == 0) {
      return socket;
    }
  }
  const std::string cause = std::strerror(errno);
  throw InputError("cannot listen on " + address.str() + ": " + cause);
}

Socket::~Socket() { ::close(descriptor_); }

Address Socket::local() const {
  Address address;
  ::getsockname(descriptor_, address.raw(), &address.size_);
  return address;
}

std::shared_ptr<Socket> Socket::accept() const {
  const int accepted = ::accept4(descriptor_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0) return nullptr;
  // A machine that loses power closes nothing. This ends its connections within a minute.
  set_option(accepted, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(accepted, IPPROTO_TCP, TCP_KEEPIDLE, 20);
  set_option(accepted, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set_option(accepted, IPPROTO_TCP, TCP_KEEPCNT, 4);
  return std::make_shared<Socket>(accepted);
}

bool Socket::read(std::string& text) const {
  char buffer[4096];
  const ssize_t count = ::recv(descriptor_, buffer, sizeof(buffer), 0);
  if (count > 0) text.append(buffer, count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

// A connection carries two short lines at most, which always fit the kernel's buffer.
void Socket::write_line(const std::string& line) const {
  const std::string text = line + "\n";
  ::send(descriptor_, text.data(), text.size(), MSG_NOSIGNAL);
}

void Socket::hang_up() const { ::shutdown(descriptor_, SHUT_RDWR); }

}  // namespace scriptoptim
