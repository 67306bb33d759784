#include "train/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace scriptoptim {
namespace {

constexpr std::chrono::milliseconds kBarPeriod(100);
constexpr std::chrono::seconds kLinePeriod(10);
constexpr int kBarWidth = 20;

template <typename... Values>
std::string printed(const char* format, Values... values) {
  char text[96];
  std::snprintf(text, sizeof text, format, values...);
  return text;
}

std::string clock_time(double seconds) {
  const long whole = static_cast<long>(seconds + 0.5);
  if (whole < 3600) return printed("%ld:%02ld", whole / 60, whole % 60);
  return printed("%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60, whole % 60);
}

bool on_terminal() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) && !(kind && std::string(kind) == "dumb");
}

size_t columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(const Optimizer& job, int64_t epochs, int64_t steps_per_epoch, int64_t done)
    : job_(job),
      epochs_(epochs),
      steps_per_epoch_(steps_per_epoch),
      done_before_(done),
      terminal_(on_terminal()),
      due_(terminal_ ? start_ : start_ + kLinePeriod) {}

void Progress::update(int64_t done, double loss) {
  const Clock::time_point now = Clock::now();
  if (now < due_) return;
  due_ = now + (terminal_ ? kBarPeriod : kLinePeriod);
  const int64_t total = epochs_ * steps_per_epoch_;
  const std::string status = figures(loss) + pace(done);
  if (!terminal_) {
    std::fprintf(stderr, "%s  step %ld/%ld%s\n", epoch(done).c_str(), long{done}, long{total},
                 status.c_str());
    return;
  }
  std::string bar(static_cast<size_t>(static_cast<double>(done) / total * kBarWidth), '#');
  bar.resize(kBarWidth, '.');
  // A line that wrapped could not be drawn over.
  const std::string line = (epoch(done) + " [" + bar + "]" + status).substr(0, columns() - 1);
  std::fprintf(stderr, "\r%s\033[K", line.c_str());
  bar_shown_ = true;
}

void Progress::end_epoch(int64_t done, double loss, const std::optional<Evaluation>& evaluation) {
  clear();
  std::string line = epoch(done) + figures(loss);
  if (evaluation) line += printed("  eval loss %.4g", evaluation->loss);
  if (evaluation && evaluation->accuracy) line += printed("  accuracy %.2f%%", 100 * *evaluation->accuracy);
  std::fprintf(stderr, "%s%s\n", line.c_str(), terminal_ ? "" : pace(done).c_str());
  due_ = terminal_ ? start_ : Clock::now() + kLinePeriod;
}

void Progress::clear() {
  if (bar_shown_) std::fputs("\r\033[K", stderr);
  bar_shown_ = false;
}

double Progress::seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

std::string Progress::epoch(int64_t done) const {
  return printed("epoch %ld/%ld", long{(done - 1) / steps_per_epoch_ + 1}, long{epochs_});
}

std::string Progress::figures(double loss) const {
  const std::optional<double> norm = job_.grad_norm();
  return printed("  loss %.4g", loss) + (norm ? printed("  grad norm %.3g", *norm) : "");
}

std::string Progress::pace(int64_t done) const {
  const double rate = static_cast<double>(done - done_before_) / seconds();
  const double left = static_cast<double>(epochs_ * steps_per_epoch_ - done) / rate;
  return printed(rate < 100 ? "  %.3g steps/s  " : "  %.0f steps/s  ", rate) + clock_time(left) + " left";
}

}  // namespace scriptoptim
