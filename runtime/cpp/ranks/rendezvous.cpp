#include "ranks/rendezvous.h"

#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "common/input_error.h"
#include "common/socket.h"

namespace scriptoptim {
namespace {

using Gloo = c10d::ProcessGroupGloo;

// A rank that ends is noticed at once. This is for one that falls silent, and must outlast an evaluation.
constexpr std::chrono::minutes kSilence(30);

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string required(const char* name) {
  if (const std::string value = variable(name); !value.empty()) return value;
  throw InputError(c10::str(name, " is not set; a data-parallel run needs WORLD_SIZE, RANK, MASTER_ADDR and ",
                            "MASTER_PORT"));
}

int number(const char* name, int least, int most) {
  const std::string text = required(name);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || value < least || value > most) {
    throw InputError(c10::str(name, " is '", text, "', but must be an integer from ", least, " to ", most));
  }
  return value;
}

// By its spelling: a machine's own name may resolve to loopback there and still be how others reach it.
bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

// torchrun's store outlives the ranks, and still holds the keys of those before a restart. Its count of
// restarts is each machine's own. So rank 0 takes a number that is new to the store, and each other rank asks
// for it under another new number.
std::string agree_on_round(c10d::Store& store, const Membership& member) {
  const std::string own = std::to_string(store.add("numbers", 1));
  if (member.rank != 0) {
    store.set(c10::str("asks/", member.rank), own);
    const std::string round = store.get_to_str("answer/" + own);
    store.add("heard/" + round, 1);
    return round;
  }
  const auto deadline = std::chrono::steady_clock::now() + store.getTimeout();
  while (store.add("heard/" + own, 0) < member.size - 1) {
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error("not all ranks have come in time");
    for (int rank = 1; rank < member.size; ++rank) {
      const std::string key = c10::str("asks/", rank);
      if (store.check({key})) store.set("answer/" + store.get_to_str(key), own);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return own;
}

c10::intrusive_ptr<c10d::Store> open_store(const Membership& member) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(member.port);
  options.isServer = member.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  if (options.isServer && is_loopback(member.host)) {
    // Left to itself, the store listens on every interface. It closes the descriptor that it is given.
    const auto address = Address::parse(c10::str("[", member.host, "]:", member.port));
    options.masterListenFd = ::dup(Socket::listen(address)->descriptor());
  }
  const auto ours = c10::make_intrusive<c10d::PrefixStore>(
      "scriptoptim", c10::make_intrusive<c10d::TCPStore>(member.host, options));
  return c10::make_intrusive<c10d::PrefixStore>(agree_on_round(*ours, member), ours);
}

c10::intrusive_ptr<Gloo::Options> gloo_options(const Membership& member) {
  if (!is_loopback(member.host) || !variable("GLOO_SOCKET_IFNAME").empty()) {
    return Gloo::Options::create_default(kSilence);
  }
  auto options = Gloo::Options::create(kSilence);
  options->devices.push_back(Gloo::createDeviceForHostname(member.host));
  return options;
}

}  // namespace

std::optional<Membership> membership_from_environment() {
  if (variable("WORLD_SIZE").empty()) return std::nullopt;
  const int size = number("WORLD_SIZE", 1, 1 << 20);
  if (size == 1) return std::nullopt;
  return Membership{number("RANK", 0, size - 1), size, required("MASTER_ADDR"),
                    number("MASTER_PORT", 1, 65535)};
}

c10::IValue join_group(const Membership& member) {
  constexpr auto kType = c10d::ProcessGroup::BackendType::GLOO;
  try {
    const auto store = open_store(member);
    auto group = c10::make_intrusive<c10d::ProcessGroup>(store, member.rank, member.size);
    group->setDefaultBackend(kType);
    group->setBackend(c10::kCPU, kType,
                      c10::make_intrusive<Gloo>(store, member.rank, member.size, gloo_options(member)));
    return group;
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error(c10::str("rank ", member.rank, " could not meet the others at ", member.host,
                                      ":", member.port, ": ", message_of(error)));
  }
}

}  // namespace scriptoptim
