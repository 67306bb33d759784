// Runs the rule's arithmetic on numbers on the host, once for the parameters that share group and scalars.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "native/proof.h"

namespace scriptoptim::native {

// What a form's `prepare` starts from.
struct Given {
  const double* options;
  double step, grad_factor;
  double scalars[kMaxScalars];
};

struct Batch {
  // Before any fact is known, which is all there is to an elementwise rule.
  Coefficients coefficients;
  Given given;
  const Form* form;
  std::int64_t group;
  // Rows of the table of scalars.
  double before[kMaxScalars];
  double after[kMaxScalars];
};

class Batches {
 public:
  // A table of scalars that is on a GPU is fetched, which waits.
  void begin(const StoreView& store, double factor) {
    batches_.clear();
    table_ = store.scalars.is_cpu() ? store.scalars : store.scalars.cpu();
    rows_ = table_.mutable_data_ptr<double>();
    width_ = table_.size(1);
    factor_ = factor;
  }

  // False if the kernel cannot step it.
  bool join(const StoreView& store, std::size_t index, Item& item, const Form& form) {
    const double* row = rows_ + index * width_;
    const std::int64_t group_index = store.slots[index].group;
    item.batch = find(group_index, form, row);
    if (item.batch == batches_.size()) {
      const Group& group = store.groups[group_index];
      if (!group.complete || width_ > kMaxScalars) return false;
      Batch& batch = batches_.emplace_back();
      batch.form = &form;
      batch.group = group_index;
      std::copy_n(row, width_, batch.before);
      std::copy_n(row, width_, batch.after);
      batch.given = {group.options.data(), ++batch.after[0], group.maximize ? -factor_ : factor_, {}};
      double scalars[kMaxScalars], facts[kMaxFacts] = {1, 1, 1};
      for (std::size_t k = 0; k < store.columns.size(); ++k)
        scalars[k] = batch.given.scalars[k] = row[store.columns[k]];
      form.prepare(batch.given.options, batch.given.step, scalars, facts, batch.coefficients);
      for (std::size_t k = 0; k < store.columns.size(); ++k) batch.after[store.columns[k]] = scalars[k];
      batch.coefficients.grad_factor = batch.given.grad_factor;
      batch.coefficients.step = Index(batch.given.step);
    }
    return (of(item).coefficients.read & ~item.present) == 0;
  }

  // Writes the new scalars of these parameters, which have joined.
  void commit(const Proof& proof, const std::vector<std::size_t>& indices) {
    for (const std::size_t i : indices) std::copy_n(of(proof.items[i]).after, width_, rows_ + i * width_);
  }

  // For a form whose scalars depend on the tensor.
  void commit_late(const StoreView& store, std::size_t index, const double* scalars) {
    for (std::size_t k = 0; k < store.columns.size(); ++k)
      rows_[index * width_ + store.columns[k]] = scalars[k];
  }

  void write_back(const StoreView& store) const {
    if (!table_.is_same(store.scalars)) store.scalars.copy_(table_);
  }

  const Batch& of(const Item& item) const { return batches_[item.batch]; }

  // The parameters of one device that a rule sees together, as in scripted/portable/plan.py.
  std::vector<std::vector<std::size_t>> cohorts(const Proof& proof,
                                                const std::vector<std::size_t>& indices) const {
    std::map<std::string, std::vector<std::size_t>> members;
    for (const std::size_t i : indices) {
      const Batch& batch = of(proof.items[i]);
      std::string key(reinterpret_cast<const char*>(batch.before), width_ * sizeof(double));
      members[key + char(proof.store.slots[i].dtype) + std::to_string(batch.group)].push_back(i);
    }
    std::vector<std::vector<std::size_t>> found;
    for (auto& [key, same] : members) found.push_back(std::move(same));
    return found;
  }

 private:
  // The number of a batch that fits, or of the next. A group seldom has more than a few, such as one for its
  // matrices and one for its biases, so only the latest are tried.
  std::size_t find(std::int64_t group, const Form& form, const double* row) const {
    constexpr std::size_t kTried = 16;
    for (std::size_t k = batches_.size();
         k-- > 0 && batches_.size() - k <= kTried && batches_[k].group == group;) {
      if (batches_[k].form == &form && std::equal(row, row + width_, batches_[k].before)) return k;
    }
    return batches_.size();
  }

  std::vector<Batch> batches_;
  at::Tensor table_;
  double* rows_ = nullptr;
  std::int64_t width_ = 0;
  double factor_ = 1;
};

}  // namespace scriptoptim::native
