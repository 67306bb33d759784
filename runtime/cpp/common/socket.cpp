#include "common/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstring>

#include "common/input_error.h"

namespace scriptoptim {
namespace {

void set_option(int descriptor, int level, int name, int value) {
  ::setsockopt(descriptor, level, name, &value, sizeof(value));
}

const sockaddr_in& as_v4(const sockaddr* address) { return *reinterpret_cast<const sockaddr_in*>(address); }
const sockaddr_in6& as_v6(const sockaddr* address) { return *reinterpret_cast<const sockaddr_in6*>(address); }
const sockaddr_un& as_unix(const sockaddr* address) { return *reinterpret_cast<const sockaddr_un*>(address); }

[[noreturn]] void cannot_listen(int error, const Address& address) {
  throw InputError("cannot listen on " + address.str() + ": " + std::strerror(error));
}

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

Address Address::abstract(const std::string& name) {
  Address address;
  auto& own = *reinterpret_cast<sockaddr_un*>(address.raw());
  own.sun_family = AF_UNIX;
  address.size_ = offsetof(sockaddr_un, sun_path) + 1 + name.copy(own.sun_path + 1, sizeof(own.sun_path) - 2);
  return address;
}

bool Address::is_loopback() const {
  if (storage_.ss_family == AF_INET) return ntohl(as_v4(raw()).sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  return IN6_IS_ADDR_LOOPBACK(&as_v6(raw()).sin6_addr);
}

std::string Address::str() const {
  if (storage_.ss_family == AF_UNIX) return "@" + std::string(as_unix(raw()).sun_path + 1);
  char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
  ::getnameinfo(raw(), size_, host, sizeof(host), port, sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV);
  return (storage_.ss_family == AF_INET6 ? "[" + std::string(host) + "]" : host) + ":" + port;
}

std::shared_ptr<Socket> Socket::listen(const Address& address) {
  const auto socket = bind(address);
  socket->start_listening();
  return socket;
}

std::shared_ptr<Socket> Socket::bind(const Address& address) {
  const int family = address.storage_.ss_family;
  const int descriptor = ::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (descriptor < 0) cannot_listen(errno, address);
  auto socket = std::make_shared<Socket>(descriptor);
  // A restarted server takes its port back at once.
  set_option(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
  if (family == AF_INET6) set_option(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, 1);
  if (::bind(descriptor, address.raw(), address.size_) != 0) cannot_listen(errno, address);
  return socket;
}

void Socket::start_listening() const {
  const Address address = local();
  if (::listen(descriptor_, SOMAXCONN) != 0) cannot_listen(errno, address);
}

std::shared_ptr<Socket> Socket::connect(const Address& address, std::chrono::milliseconds patience) {
  const int descriptor = ::socket(address.storage_.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (descriptor < 0) throw std::runtime_error(std::strerror(errno));
  auto socket = std::make_shared<Socket>(descriptor);
  socket->patience_ = patience;
  int error = ::connect(descriptor, address.raw(), address.size_) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    socket->wait_for(POLLOUT);
    socklen_t size = sizeof(error);
    ::getsockopt(descriptor, SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error != 0) throw std::runtime_error(std::strerror(error));
  return socket;
}

Socket::~Socket() { ::close(descriptor_); }

Address Socket::local() const {
  Address address;
  ::getsockname(descriptor_, address.raw(), &address.size_);
  return address;
}

Address Socket::peer() const {
  Address address;
  ::getpeername(descriptor_, address.raw(), &address.size_);
  return address;
}

bool Socket::peer_is_own_user() const {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return ::getsockopt(descriptor_, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::geteuid();
}

std::shared_ptr<Socket> Socket::accept() const {
  const int accepted = ::accept4(descriptor_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0) return nullptr;
  // A machine that loses power closes nothing. This ends its connections within a minute.
  set_option(accepted, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(accepted, IPPROTO_TCP, TCP_KEEPIDLE, 20);
  set_option(accepted, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set_option(accepted, IPPROTO_TCP, TCP_KEEPCNT, 4);
  set_option(accepted, IPPROTO_TCP, TCP_USER_TIMEOUT, 60'000);
  set_option(accepted, IPPROTO_TCP, TCP_NODELAY, 1);
  return std::make_shared<Socket>(accepted);
}

bool Socket::read(std::string& text) const {
  char buffer[4096];
  const ssize_t count = ::recv(descriptor_, buffer, sizeof(buffer), 0);
  if (count > 0) text.append(buffer, count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

// For a connection's first line, which always fits the kernel's buffer.
void Socket::write_line(const std::string& line) const {
  const std::string text = line + "\n";
  ::send(descriptor_, text.data(), text.size(), MSG_NOSIGNAL);
}

void Socket::send(std::span<iovec> blocks) const { transfer(blocks, true); }
void Socket::receive(std::span<iovec> blocks) const { transfer(blocks, false); }

void Socket::transfer(std::span<iovec> blocks, bool sending) const {
  for (size_t moved = 0;;) {
    for (; !blocks.empty() && moved >= blocks[0].iov_len; blocks = blocks.subspan(1))
      moved -= blocks[0].iov_len;
    if (blocks.empty()) return;
    blocks[0] = {static_cast<char*>(blocks[0].iov_base) + moved, blocks[0].iov_len - moved};
    msghdr message{};
    message.msg_iov = blocks.data();
    message.msg_iovlen = std::min<size_t>(blocks.size(), IOV_MAX);
    const ssize_t count =
        sending ? ::sendmsg(descriptor_, &message, MSG_NOSIGNAL) : ::recvmsg(descriptor_, &message, 0);
    if (count == 0) throw std::runtime_error("the connection was closed");
    if (count < 0 && errno != EAGAIN && errno != EINTR) throw std::runtime_error(std::strerror(errno));
    if (count < 0) wait_for(sending ? POLLOUT : POLLIN);
    moved = std::max<ssize_t>(count, 0);
  }
}

void Socket::wait_for(short event) const {
  pollfd watched{descriptor_, event, 0};
  if (::poll(&watched, 1, static_cast<int>(patience_.count())) == 0)
    throw std::runtime_error("it did not answer in " + std::to_string(patience_.count() / 1000) + " s");
}

void Socket::hang_up() const { ::shutdown(descriptor_, SHUT_RDWR); }

}  // namespace scriptoptim
