// Stream sockets and their addresses.
#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <chrono>
#include <memory>
#include <span>
#include <string>

namespace scriptoptim {

class Address {
 public:
  // Resolves "HOST:PORT" or "[HOST]:PORT". Throws InputError.
  static Address parse(const std::string& text);

  // In Linux's abstract namespace, which has no files and is seen by just those who share this loopback.
  static Address abstract(const std::string& name);

  bool is_loopback() const;
  // The numeric "HOST:PORT", or "@name".
  std::string str() const;

 private:
  friend class Socket;
  sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage_); }
  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }

  sockaddr_storage storage_{};
  socklen_t size_ = sizeof(storage_);
};

// Only connect(), send() and receive() wait.
class Socket {
 public:
  // These throw InputError. listen() is bind() and then start_listening().
  static std::shared_ptr<Socket> listen(const Address& address);
  static std::shared_ptr<Socket> bind(const Address& address);
  void start_listening() const;

  // Each wait on the result takes at most `patience`. Throws std::runtime_error.
  static std::shared_ptr<Socket> connect(const Address& address, std::chrono::milliseconds patience);

  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  int descriptor() const { return descriptor_; }
  Address local() const;
  Address peer() const;
  // Of an abstract socket: whether the other end belongs to this process's user.
  bool peer_is_own_user() const;

  // Null if no connection could be taken.
  std::shared_ptr<Socket> accept() const;
  // Appends what has arrived. False once the connection has ended.
  bool read(std::string& text) const;
  void write_line(const std::string& line) const;
  // These move all of `blocks`, and use them up. They throw std::runtime_error if the connection ends first.
  void send(std::span<iovec> blocks) const;
  void receive(std::span<iovec> blocks) const;
  // Ends the connection, as both sides then see. Any thread may call it.
  void hang_up() const;

 private:
  void wait_for(short event) const;
  void transfer(std::span<iovec> blocks, bool sending) const;

  int descriptor_;
  // Negative for ever.
  std::chrono::milliseconds patience_{-1};
};

}  // namespace scriptoptim
