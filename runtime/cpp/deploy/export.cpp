#include <c10/util/hash.h>

#include <filesystem>
#include <map>
#include <set>

#include "common/artifact.h"
#include "common/output.h"
#include "data/paths.h"
#include "deploy/commands.h"
#include "deploy/tensor_file.h"
#include "embed/engine.h"
#include "job/open.h"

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

// As runtime/_buffer_digests.py works it out.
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

}  // namespace

int run_export(const std::vector<std::string>& args) {
  const Flags flags(args, "JOB", {"--out"}, {"--trainable"});
  check_apart(flags, "--out", flags.file(), "the job");
  check_output(flags, "--out");
  prepare_torch();
  const Optimizer job = as_job(load_artifact(flags.file(), flags, /*quiet=*/true), flags.file());

  const std::vector<at::Tensor> params = job.params(), averages = job.eval_params();
  std::map<const c10::TensorImpl*, at::Tensor> deployed;
  for (size_t i = 0; i < params.size(); ++i) deployed[params[i].unsafeGetTensorImpl()] = averages[i];

  const auto trained = flags.has("--trainable") ? std::optional(trained_in(job)) : std::nullopt;
  std::vector<Outline> outlines;
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : state_dict_of(job.module())) {
    const auto stepped = deployed.find(tensor.unsafeGetTensorImpl());
    if (trained && !trained->contains(tensor.unsafeGetTensorImpl())) continue;
    if (tensor.layout() != at::kStrided)
      throw InputError("cannot export " + flags.file() + ": " + in_quotes(name) +
                       " is sparse, which safetensors cannot hold");
    outlines.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
    tensors.push_back(stepped == deployed.end() ? tensor : stepped->second);
  }
  if (tensors.empty()) throw InputError("cannot export " + flags.file() + ": its model has no such weights");

  const std::string out = flags.required("--out");
  TensorFile file(out, outlines);
  for (size_t i = 0; i < tensors.size(); ++i) file.append(i, tensors[i]);
  file.commit();
  JsonLine().add("tensors", tensors.size()).add("bytes", std::filesystem::file_size(out)).print();
  return 0;
}

}  // namespace scriptoptim
