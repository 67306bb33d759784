#include <algorithm>

#include "common/artifact.h"
#include "common/output.h"
#include "data/paths.h"
#include "data/widths.h"
#include "deploy/commands.h"
#include "deploy/tensor_file.h"
#include "job/inference.h"
#include "job/open.h"

namespace scriptoptim {
namespace {

using Outputs = std::vector<std::pair<std::string, at::Tensor>>;

// The tensors in `value`, whose own `name` is empty if it is the whole output.
void collect(const c10::IValue& value, const std::string& name, Outputs& outputs) {
  const std::string stem = name.empty() ? "output" : name;
  if (value.isTensor()) {
    outputs.emplace_back(stem, value.toTensor());
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      const std::string key = entry.key().isString() ? entry.key().toStringRef() : c10::str(entry.key());
      collect(entry.value(), name.empty() ? key : name + "." + key, outputs);
    }
  } else if (value.isTuple() || value.isList()) {
    const auto items = value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    for (size_t i = 0; i < items.size(); ++i) collect(items[i], c10::str(stem, ".", i), outputs);
  }
}

bool has_rows(const at::Tensor& tensor, size_t rows) {
  return tensor.dim() > 0 && tensor.size(0) == static_cast<int64_t>(rows);
}

class Predictor {
 public:
  Predictor(Optimizer& job, const Dataset& data) : job_(job), data_(data), model_(job) {}

  Outputs outputs(std::span<const int64_t> rows) {
    const Batch batch = data_.batch(rows);
    const c10::IValue output = model_.forward(std::span(batch).first(batch.size() - skips_last_));
    // A model that computes its own loss may give its predictions if it gets no target.
    if (!skips_last_ && !has_criterion(job_) && output.isTensor() && output.toTensor().dim() == 0 &&
        forward_arguments(job_)[batch.size() - 1].default_value()) {
      skips_last_ = true;
      return outputs(rows);
    }
    Outputs found;
    collect(output, "", found);
    return found;
  }

 private:
  const Optimizer& job_;
  const Dataset& data_;
  const Inference model_;
  bool skips_last_ = false;
};

// The tensors of the file, going by the outputs of a first batch of `rows` rows.
std::vector<Outline> outline_outputs(const Outputs& first, size_t rows, int64_t all_rows) {
  std::vector<Outline> outlines;
  std::vector<std::string> left_out;
  for (const auto& [name, tensor] : first) {
    if (has_rows(tensor, rows)) {
      outlines.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
      outlines.back().sizes.front() = all_rows;
    } else {
      left_out.push_back(c10::str(in_quotes(name), " of shape ", tensor.sizes()));
    }
  }
  if (outlines.empty()) {
    throw std::runtime_error("no output of the model has a row for each example: it gives " +
                             (left_out.empty() ? "no tensor" : joined(left_out)));
  }
  if (!left_out.empty()) note("leaving out what has no row for each example: " + joined(left_out));
  return outlines;
}

const at::Tensor& output_for(const Outline& wanted, const Outputs& outputs, size_t rows) {
  const auto found = std::ranges::find(outputs, wanted.name, &Outputs::value_type::first);
  if (found == outputs.end() || !has_rows(found->second, rows) ||
      found->second.scalar_type() != wanted.dtype ||
      found->second.sizes().slice(1) != c10::IntArrayRef(wanted.sizes).slice(1)) {
    throw std::runtime_error(
        "the model's output " + in_quotes(wanted.name) +
        " has another dtype or shape than in the first batch, or no row for each example");
  }
  return found->second;
}

}  // namespace

int run_predict(const std::vector<std::string>& args) {
  const Flags flags(args, "JOB", {"--data", "--columns", "--batch-size", "--out"});
  flags.required("--data");
  const int64_t batch_size = batch_size_of(flags);
  check_apart(flags, "--out", flags.file(), "the job");
  check_output(flags, "--out");
  prepare_torch();
  Optimizer job = as_job(load_artifact(flags.file(), flags, /*quiet=*/true), flags.file());
  Columns columns(job, flags.text("--columns"), Columns::Wanted::Inputs);
  Dataset data(flags.texts("--data"), columns, /*held_out=*/false, device_of(flags));
  Predictor predictor(job, data);
  choose_widths(job, data, /*has_target=*/false, [&] {
    return predictor.outputs(row_range(0, std::min(batch_size, data.rows()))).at(0).second;
  });

  std::vector<Outline> outlines;
  std::optional<TensorFile> file;
  for_each_batch(flags.file(), data, batch_size, [&](std::span<const int64_t> rows) {
    const Outputs outputs = predictor.outputs(rows);
    if (!file) {
      outlines = outline_outputs(outputs, rows.size(), data.rows());
      file.emplace(flags.required("--out"), outlines);
    }
    for (size_t i = 0; i < outlines.size(); ++i)
      file->append(i, output_for(outlines[i], outputs, rows.size()));
  });
  file->commit();
  JsonLine().add("rows", data.rows()).add("tensors", outlines.size()).print();
  return 0;
}

}  // namespace scriptoptim
