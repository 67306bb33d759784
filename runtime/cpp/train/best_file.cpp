#include "train/best_file.h"

#include <c10/util/ScopeExit.h>
#include <sys/stat.h>

#include <cmath>
#include <ostream>

#include "embed/atomic_file.h"
#include "job/evaluate.h"
#include "job/open.h"

namespace scriptoptim {
namespace {

// An empty file, as mktemp makes, holds nothing to lose.
std::string stamp_of(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || status.st_size == 0) return "";
  return c10::str(status.st_ino, " ", status.st_size, " ", status.st_mtim.tv_sec, " ",
                  status.st_mtim.tv_nsec);
}

// The columns were arranged for `job`.
void check_same_order(const Optimizer& job, const Optimizer& other) {
  const auto ours = forward_arguments(job), theirs = forward_arguments(other);
  for (size_t slot = 0; slot < theirs.size(); ++slot) {
    const auto found = std::ranges::find(ours, theirs[slot].name(), &c10::Argument::name);
    if (found != ours.end() && found != ours.begin() + slot)
      throw std::runtime_error("its model takes " + theirs[slot].name() + " in another place");
  }
}

}  // namespace

BestFile::BestFile(std::string path, const Optimizer& job, Dataset& held_out, int64_t batch_size)
    : path_(std::move(path)), job_(job), held_out_(held_out), batch_size_(batch_size) {
  catch_up();
}

void BestFile::offer(double loss) {
  // It keeps other writers out, such as the runs of a sweep, from the comparison until the file is in place.
  AtomicFile file(path_);
  catch_up();
  if (!(loss < loss_)) return;
  std::ostream stream(&file);
  job_.module().save(stream);
  file.commit();
  loss_ = loss;
  // A run that was waiting needs longer than this to write its own.
  stamp_ = stamp_of(path_);
}

void BestFile::catch_up() {
  const std::string stamp = stamp_of(path_);
  if (stamp == stamp_) return;
  try {
    const double loss = stamp.empty() ? Position::kNoLoss : evaluate_file();
    loss_ = std::isnan(loss) ? Position::kNoLoss : loss;
    stamp_ = stamp;
  } catch (const DataLost&) {
    throw;
  } catch (const std::exception& error) {
    throw InputError("--keep-best " + path_ +
                     " is there already, and cannot be compared with this run: " + message_of(error));
  }
}

double BestFile::evaluate_file() const {
  Optimizer other = as_job(Optimizer(path_, {Kernel::Portable, held_out_.device()}), path_);
  check_same_order(job_, other);
  const auto give_back = c10::make_scope_exit([this, ours = held_out_.dtypes()] { held_out_.give_as(ours); });
  fit_for_evaluation(other, held_out_, batch_size_);
  return evaluate(other, held_out_, batch_size_).loss;
}

}  // namespace scriptoptim
