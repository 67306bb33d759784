#include "ranks/channel.h"

#include <ATen/ops/zeros.h>
#include <torch/csrc/jit/serialization/import.h>

#include <cstdlib>
#include <sstream>

#include "common/output.h"
#include "embed/message.h"

namespace scriptoptim {

// The archive of scripted/parallel/data_parallel.py. The build generates this function.
std::string saved_collectives();

namespace {

torch::jit::Module load_script() {
  std::istringstream archive(saved_collectives());
  return torch::jit::load(archive);
}

}  // namespace

Channel::Channel(const Membership& member)
    : rank_(member.rank), size_(member.size), script_(load_script()), group_(join_group(member)) {}

void Channel::sum(const at::Tensor& values) { collective("sum", {values}); }

void Channel::broadcast(const at::Tensor& values) { collective("broadcast", {values, rank_ == 0}); }

std::vector<std::string> Channel::gather(const std::string& text) {
  // Each rank fills its own part of an array of zeros, so a sum is all it takes.
  const at::Tensor lengths = at::zeros({size_}, at::kLong);
  lengths[rank_] = std::ssize(text);
  sum(lengths);
  const int64_t width = std::max<int64_t>(1, lengths.max().item<int64_t>());
  const at::Tensor table = at::zeros({size_, width}, at::kByte);
  char* const rows = static_cast<char*>(table.data_ptr());
  text.copy(rows + rank_ * width, text.size());
  sum(table);
  std::vector<std::string> texts;
  for (int64_t rank = 0; rank < size_; ++rank)
    texts.emplace_back(rows + rank * width, lengths[rank].item<int64_t>());
  return texts;
}

at::Tensor Channel::census(const c10::IValue& grads) {
  return script_.run_method("census", grads).toTensor();
}

c10::IValue Channel::combine(const c10::IValue& params, const c10::IValue& grads, double weight,
                             const at::Tensor& census) {
  return collective("combine", {params, grads, weight, census});
}

c10::IValue Channel::collective(const std::string& method, std::vector<c10::IValue> arguments) {
  const at::NoGradGuard no_grad;
  arguments.push_back(group_);
  try {
    return script_.get_method(method)(std::move(arguments));
  } catch (const std::exception& error) {
    note(c10::str("rank ", rank_,
                  " has lost the other ranks, and the last checkpoint stands: ", message_of(error)));
    // Not by unwinding: the group's destructor waits for messages in flight, and the peers for this process.
    std::_Exit(1);
  }
}

}  // namespace scriptoptim
