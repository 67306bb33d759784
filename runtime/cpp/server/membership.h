// Which cluster a server has stepped in, and in which place. It is saved with the checkpoint, so that
// `connect` can tell whether its servers are still one optimizer. _client/agreement.py makes that check.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/ops/tensor.h>

#include "common/input_error.h"

namespace scriptoptim::server {

struct Seat {
  // 0 for none.
  int64_t cluster = 0;
  int64_t place = 0;
  int64_t size = 1;

  bool operator==(const Seat&) const = default;
};

class Membership {
 public:
  struct Record {
    Seat seat = {};
    // The steps that it had when it was regrouped, which are no part of this cluster's history.
    int64_t base = 0;
    // Steps that were prepared and neither committed nor withdrawn, so that other servers may have taken
    // them. Those of a trainer that died in between stay for good.
    int64_t open = 0;
    // Until then, a first step that is refused leaves the server free to sit elsewhere.
    bool settled = false;
  };

  explicit Membership(c10::impl::GenericDict host_state) : host_state_(std::move(host_state)) {
    if (!host_state_.contains(kKey)) return;
    const at::Tensor saved = host_state_.at(kKey).toTensor().cpu();
    if (saved.scalar_type() != at::kLong || saved.dim() != 1 || saved.numel() != 6)
      throw InputError(c10::str("the artifact's host_state has a '", kKey, "' that no server wrote"));
    const auto own = saved.accessor<int64_t, 1>();
    record_ = {{own[0], own[1], own[2]}, own[3], own[4], own[5] != 0};
  }

  const Record& record() const { return record_; }

  void check(const Seat& seat) const {
    const Seat& own = record_.seat;
    TORCH_CHECK_VALUE(own.cluster == 0 || own == seat, "since this trainer connected, it has become server ",
                      own.place, " of ", own.size, " in another cluster or order; connect again");
  }

  void check_alone() const {
    TORCH_CHECK_VALUE(record_.seat.cluster == 0, "it is one of ", record_.seat.size,
                      " servers that clip or skip by the norm over all of them; connect to all, or with "
                      "regroup=True to train it by itself");
  }

  void begin(const Seat& seat) {
    check(seat);
    set({seat, record_.base, record_.open + 1, record_.settled});
  }

  void commit(const Seat& seat) {
    TORCH_CHECK_VALUE(seat == record_.seat, "it was regrouped in the middle of the step; connect again");
    set({seat, record_.base, record_.open - 1, true});
  }

  void withdraw(const Seat& seat) {
    if (seat != record_.seat) return;
    const bool stays = record_.settled || record_.open > 1;
    set(stays ? Record{seat, record_.base, record_.open - 1, record_.settled} : Record{});
  }

  // Trainers that start together ask for the same seat, and the later ones must not move the base.
  void regroup(const Seat& seat, int64_t steps) {
    if (seat != record_.seat) set(seat.size == 1 ? Record{} : Record{seat, steps, 0, true});
  }

 private:
  // A stored format: the numbers of a Record, in order.
  static constexpr char kKey[] = "server.cluster";

  void set(const Record& record) {
    record_ = record;
    const auto& [seat, base, open, settled] = record;
    if (seat.cluster == 0) return void(host_state_.erase(kKey));
    const int64_t numbers[] = {seat.cluster, seat.place, seat.size, base, open, settled};
    host_state_.insert_or_assign(kKey, at::tensor(at::IntArrayRef(numbers), at::dtype(at::kLong)));
  }

  c10::impl::GenericDict host_state_;
  Record record_;
};

}  // namespace scriptoptim::server
