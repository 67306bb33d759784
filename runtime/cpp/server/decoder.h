#pragma once

#include <torch/csrc/distributed/rpc/rpc_agent.h>
#include <torch/csrc/jit/frontend/script_type_parser.h>

#include "server/link.h"

namespace scriptoptim::server {

// torch decodes a message with the type resolver of the process's RPC agent. This agent has nothing else.
class Decoder final : public rpc::RpcAgent {
 public:
  static void install() { setCurrentRpcAgent(std::make_shared<Decoder>()); }

  Decoder() : RpcAgent(rpc::WorkerInfo("server", int64_t{0}), nullptr, {}) {
    setTypeResolver(std::make_shared<rpc::TypeResolver>([](const c10::QualifiedName& name) {
      // Containers of built-in types only: a caller cannot build objects of the artifact's classes.
      return c10::StrongTypePtr(nullptr, torch::jit::ScriptTypeParser().parseType(name.qualifiedName()));
    }));
  }

 private:
  [[noreturn]] static void refuse() { throw std::runtime_error("the server has no RPC peers"); }

  c10::intrusive_ptr<rpc::JitFuture> send(const rpc::WorkerInfo&, MessagePtr, float,
                                          const rpc::DeviceMap&) override {
    refuse();
  }
  const rpc::WorkerInfo& getWorkerInfo(const std::string&) const override { refuse(); }
  const rpc::WorkerInfo& getWorkerInfo(rpc::worker_id_t) const override { refuse(); }
  std::vector<rpc::WorkerInfo> getWorkerInfos() const override { return {}; }
  std::unordered_map<std::string, std::string> getMetrics() override { return {}; }
  void join(bool, float) override {}
  void sync() override {}
  void startImpl() override {}
  void shutdownImpl() override {}
  void addGilWaitTime(std::chrono::microseconds) override {}
};

}  // namespace scriptoptim::server
