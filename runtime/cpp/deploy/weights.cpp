#include "deploy/weights.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/input_error.h"
#include "common/output.h"
#include "deploy/tensor_file.h"
#include "embed/engine.h"
#include "job/calls.h"

namespace scriptoptim {
namespace {

// Tied weights are there under each of their names.
std::map<std::string, at::Tensor> state_dict_of(const torch::jit::Module& job) {
  const torch::jit::Module model = job.attr("model").toModule();
  std::map<std::string, at::Tensor> by_path;
  for (const auto& [path, tensor] : model.named_parameters()) by_path[path] = tensor;
  for (const auto& [path, tensor] : model.named_buffers()) by_path[path] = tensor;
  // Format 1 does not have the eager model's names.
  if (!job.hasattr("weight_names")) return by_path;
  std::map<std::string, at::Tensor> by_name;
  for (const auto& entry : job.attr("weight_names").toGenericDict()) {
    // A model may have set a buffer to None since.
    if (const auto found = by_path.find(entry.value().toStringRef()); found != by_path.end())
      by_name[entry.key().toStringRef()] = found->second;
  }
  return by_name;
}

// As runtime/_models/buffer_digests.py works it out.
std::string digest_of(const at::Tensor& buffer) {
  const at::Tensor plain = buffer.detach().cpu().resolve_conj().resolve_neg().contiguous();
  return c10::sha1(std::string(static_cast<const char*>(plain.const_data_ptr()), plain.nbytes())).str();
}

// All that may differ from the model that training began with.
std::set<const c10::TensorImpl*> trained_in(const Optimizer& job) {
  std::set<const c10::TensorImpl*> trained;
  const std::vector<at::Tensor> params = job.params();
  const c10::impl::GenericList states = Engine(job.module()).states();
  // An optimizer may list frozen parameters too, and may have stepped one before it was frozen.
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].requires_grad() || (job.steps() > 0 && !states.get(i).toGenericDict().empty()))
      trained.insert(params[i].unsafeGetTensorImpl());
  }
  // Formats 1 and 2 have none.
  const c10::IValue digests = job.module().attr("buffer_digests", c10::Dict<std::string, std::string>());
  for (const auto& [path, buffer] : model_of(job).named_buffers()) {
    // A sparse one, such as a graph's edges, is a constant that safetensors could not hold.
    if (buffer.layout() != at::kStrided) continue;
    const c10::impl::GenericDict first = digests.toGenericDict();
    if (!first.contains(path) || first.at(path).toStringRef() != digest_of(buffer))
      trained.insert(buffer.unsafeGetTensorImpl());
  }
  return trained;
}

// `used` notes which of the renamings have met a name.
std::string renamed(std::string name, const std::vector<Renaming>& renamings, std::vector<bool>& used) {
  bool has_new_start = false;
  for (size_t i = 0; i < renamings.size(); ++i) {
    const auto& [from, to] = renamings[i];
    const bool is_inner = from.starts_with('.');
    const size_t place = name.find(from);
    if (is_inner ? place == name.npos : place != 0 || has_new_start) continue;
    name.replace(place, from.size(), to);
    has_new_start |= !is_inner;
    used[i] = true;
  }
  return name;
}

}  // namespace

size_t export_weights(const Optimizer& job, const std::string& path, bool trainable,
                      const std::vector<Renaming>& renamings) {
  const std::vector<at::Tensor> params = job.params(), averages = job.eval_params();
  std::map<const c10::TensorImpl*, at::Tensor> deployed;
  for (size_t i = 0; i < params.size(); ++i) deployed[params[i].unsafeGetTensorImpl()] = averages[i];

  const auto trained = trainable ? std::optional(trained_in(job)) : std::nullopt;
  std::vector<Outline> outlines;
  std::vector<at::Tensor> tensors;
  std::vector<bool> used(renamings.size());
  for (const auto& [name, tensor] : state_dict_of(job.module())) {
    const auto stepped = deployed.find(tensor.unsafeGetTensorImpl());
    if (trained && !trained->contains(tensor.unsafeGetTensorImpl())) continue;
    if (tensor.layout() != at::kStrided)
      throw InputError("cannot export " + in_quotes(name) + ": it is sparse, which safetensors cannot hold");
    outlines.push_back({renamed(name, renamings, used), tensor.scalar_type(), tensor.sizes().vec()});
    tensors.push_back(stepped == deployed.end() ? tensor : stepped->second);
  }
  if (tensors.empty()) throw InputError("cannot export the job: its model has no such weights");
  for (size_t i = 0; i < used.size(); ++i) {
    if (!used[i])
      throw InputError("no weight's name is left for the prefix " + in_quotes(renamings[i].from) +
                       "; the first is " + in_quotes(outlines.front().name));
  }

  TensorFile file(path, outlines);
  for (size_t i = 0; i < tensors.size(); ++i) file.append(i, tensors[i]);
  file.commit();
  return tensors.size();
}

}  // namespace scriptoptim
