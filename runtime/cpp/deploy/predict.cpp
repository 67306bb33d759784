#include <algorithm>

#include "common/artifact.h"
#include "common/output.h"
#include "data/paths.h"
#include "deploy/commands.h"
#include "deploy/predictor.h"
#include "deploy/tensor_file.h"
#include "job/open.h"
#include "job/traced_mode.h"

namespace scriptoptim {
namespace {

bool succeeds(const std::function<void()>& trial) try {
  trial();
  return true;
} catch (const std::exception&) {
  return false;
}

// The data, without its target. A last column that an optional argument could take is tried as that, and as
// the target.
Dataset inputs_for(Optimizer& job, const Flags& flags, int64_t batch_size) {
  Columns columns(job, flags.text("--columns"), Columns::Wanted::Inputs);
  const auto open = [&](Columns& taken) {
    return Dataset(flags.texts("--data"), taken, /*held_out=*/false, device_of(flags));
  };
  Dataset without = open(columns);
  if (!columns.spare()) return without;

  Columns more = columns.with_spare();
  Dataset with = open(more);
  const Dtypes stored = with.dtypes();
  const std::vector<int64_t> rows = row_range(0, std::min(batch_size, with.rows()));
  const bool is_input = succeeds([&] { Predictor(job, with, batch_size).outputs(rows); });
  with.give_as(stored);
  const bool is_target = has_criterion(job) && succeeds([&] {
                           fit_for_evaluation(job, with, batch_size);
                           Inference(job).loss(with.batch(rows));
                         });
  with.give_as(stored);
  if (is_input == is_target) {
    throw InputError(c10::str(with.path(), ": column ", *columns.spare(),
                              is_input ? " would do both as an optional argument and"
                                       : " will do neither as an optional argument nor",
                              " as the target; name it as the argument, or leave it out"));
  }
  if (is_target) note("taking column " + *columns.spare() + " for the target, and leaving it out");
  return is_input ? std::move(with) : std::move(without);
}

// The tensors of the file, and the axis of each that has the rows.
struct Predictions {
  std::vector<Outline> outlines;
  std::vector<int64_t> axes;
};

// Going by the outputs of a first batch.
Predictions outline_outputs(const Outputs& first, const std::vector<std::optional<int64_t>>& axes,
                            int64_t all_rows) {
  Predictions found;
  std::vector<std::string> left_out;
  for (size_t i = 0; i < first.size(); ++i) {
    const auto& [name, tensor] = first[i];
    if (axes[i]) {
      found.outlines.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
      found.outlines.back().sizes[*axes[i]] = all_rows;
      found.axes.push_back(*axes[i]);
    } else {
      left_out.push_back(c10::str(in_quotes(name), " of shape ", tensor.sizes()));
    }
  }
  if (found.outlines.empty()) {
    throw std::runtime_error("no output of the model has a row for each example: it gives " +
                             (left_out.empty() ? "no tensor" : joined(left_out)));
  }
  if (!left_out.empty()) note("leaving out what has no row for each example: " + joined(left_out));
  return found;
}

at::Tensor output_for(Outline wanted, int64_t axis, const Outputs& outputs, int64_t rows) {
  const at::Tensor found = output_named(outputs, wanted.name);
  wanted.sizes[axis] = rows;
  if (!found.defined() || found.scalar_type() != wanted.dtype || found.sizes() != wanted.sizes) {
    throw std::runtime_error(
        "the model's output " + in_quotes(wanted.name) +
        " has another dtype or shape than in the first batch, or no row for each example");
  }
  return found;
}

}  // namespace

int run_predict(const std::vector<std::string>& args) {
  const Flags flags(args, "JOB", {"--data", "--columns", "--batch-size", "--out"});
  flags.required("--data");
  const int64_t batch_size = batch_size_of(flags);
  check_apart(flags, "--out", flags.file(), "the job");
  check_output(flags, "--out");
  check_subfolders(flags);
  prepare_torch();
  Optimizer job = as_job(load_artifact(flags.file(), flags, /*quiet=*/true), flags.file());
  check_can_evaluate(job.module());
  Dataset data = inputs_for(job, flags, batch_size);
  Predictor predictor(job, data, batch_size);

  Predictions wanted;
  std::optional<TensorFile> file;
  for_each_batch(flags.file(), data, batch_size, [&](std::span<const int64_t> rows) {
    const Outputs outputs = predictor.outputs(rows);
    if (!file) {
      wanted = outline_outputs(outputs, predictor.axes_of_rows(outputs, rows), data.rows());
      file.emplace(flags.required("--out"), wanted.outlines);
    }
    for (size_t i = 0; i < wanted.axes.size(); ++i)
      file->append(i, output_for(wanted.outlines[i], wanted.axes[i], outputs, std::ssize(rows)),
                   wanted.axes[i]);
  });
  file->commit();
  JsonLine().add("rows", data.rows()).add("tensors", wanted.axes.size()).print();
  return 0;
}

}  // namespace scriptoptim
