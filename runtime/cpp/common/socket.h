// TCP sockets and their addresses.
#pragma once

#include <sys/socket.h>

#include <memory>
#include <string>

namespace scriptoptim {

class Address {
 public:
  // Resolves "HOST:PORT" or "[HOST]:PORT". Throws InputError.
  static Address parse(const std::string& text);

  bool is_loopback() const;
  // The numeric "HOST:PORT", and the same host with another port.
  std::string str() const;
  std::string with_port(int port) const;

 private:
  friend class Socket;
  sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage_); }
  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }

  sockaddr_storage storage_{};
  socklen_t size_ = sizeof(storage_);
};

// Never blocks.
class Socket {
 public:
  // Throws InputError.
  static std::shared_ptr<Socket> listen(const Address& address);

  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  int descriptor() const { return descriptor_; }
  Address local() const;

  // Null if no connection could be taken.
  std::shared_ptr<Socket> accept() const;
  // Appends what has arrived. False once the connection has ended.
  bool read(std::string& text) const;
  void write_line(const std::string& line) const;
  // Ends the connection, as both sides then see. Any thread may call it.
  void hang_up() const;

 private:
  int descriptor_;
};

}  // namespace scriptoptim
