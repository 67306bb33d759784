#include "server/message.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

namespace scriptoptim::server {
namespace {

using c10::ivalue::Tuple;

iovec memory_of(const at::Tensor& dense) {
  return {const_cast<void*>(dense.const_data_ptr()), dense.nbytes()};
}
iovec memory_of(std::string& bytes) { return {bytes.data(), bytes.size()}; }

// Makes a message's tensors, and lists the memory that is to be received into them.
class Arrivals {
 public:
  explicit Arrivals(size_t limit) : limit_(limit) {}

  // Before each allocation.
  void count(double bytes) {
    bytes_ += bytes;
    TORCH_CHECK(bytes_ <= limit_, "the request is over the limit of ", limit_, " bytes");
  }

  at::Tensor make(const c10::IValue& outline) {
    const auto& fields = outline.toTupleRef().elements();
    at::Tensor tensor = fields.at(1).toStringRef() == "sparse" ? sparse(fields) : dense(fields);
    if (fields.at(0).toBool()) tensor.set_requires_grad(true);
    return tensor;
  }

  std::vector<at::Tensor> blocks;

 private:
  at::Tensor dense(const c10::ivalue::TupleElements& fields) {
    const auto dtype = c10::getStringToDtypeMap().find(fields.at(1).toStringRef());
    TORCH_CHECK(dtype != c10::getStringToDtypeMap().end() && !c10::isQIntType(dtype->second),
                "a tensor has the dtype ", fields.at(1).toStringRef(), ", which the server does not take");
    const std::vector<int64_t> shape = fields.at(2).toIntVector();
    double bytes = c10::elementSize(dtype->second);
    for (const int64_t size : shape) bytes *= std::abs(static_cast<double>(size));
    count(bytes);
    const at::Tensor flat = at::empty({c10::multiply_integers(shape)}, dtype->second);
    blocks.push_back(flat);
    // This refuses strides that leave the memory.
    return flat.as_strided(shape, fields.at(3).toIntVector());
  }

  // The tensor shares the memory of its indices and values, which is filled later.
  at::Tensor sparse(const c10::ivalue::TupleElements& fields) {
    const at::Tensor indices = dense(fields.at(4).toTupleRef().elements());
    const at::Tensor values = dense(fields.at(5).toTupleRef().elements());
    return at::_sparse_coo_tensor_unsafe(indices, values, fields.at(2).toIntVector(),
                                         values.options().layout(at::kSparse), fields.at(3).toBool());
  }

  const size_t limit_;
  double bytes_ = 0;
};

}  // namespace

std::string dtype_name(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

Outgoing::Outgoing(Message message) : body_(std::move(message.body)) {
  const at::NoGradGuard no_grad;
  std::vector<c10::IValue> outlines;
  for (const at::Tensor& tensor : message.tensors) outlines.push_back(outline(tensor));
  head_ = Message("", Tuple::create(message.name, Tuple::create(std::move(outlines)))).body;
}

c10::IValue Outgoing::outline(const at::Tensor& tensor) {
  if (tensor.is_sparse()) {
    return Tuple::create({tensor.requires_grad(), "sparse", tensor.sizes().vec(), tensor.is_coalesced(),
                          outline(tensor._indices()), outline(tensor._values())});
  }
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                    "the result holds a tensor that is neither plain and dense nor sparse COO");
  at::Tensor block = tensor.cpu().resolve_conj().resolve_neg();
  if (!block.is_non_overlapping_and_dense() || block._is_zerotensor()) block = block.clone();
  blocks_.push_back(block);
  return Tuple::create(
      {tensor.requires_grad(), dtype_name(block), block.sizes().vec(), block.strides().vec()});
}

void Outgoing::send(const Socket& socket) {
  size_t sizes[] = {head_.size(), body_.size()};
  char whole = 1;
  std::vector<iovec> blocks{{sizes, sizeof sizes}, memory_of(head_), memory_of(body_)};
  for (const at::Tensor& block : blocks_) blocks.push_back(memory_of(block));
  blocks.push_back({&whole, 1});
  socket.send(blocks);
}

Message receive(const Socket& socket, size_t limit) {
  while (true) {
    size_t sizes[2];
    iovec start{sizes, sizeof sizes};
    socket.receive({&start, 1});
    Arrivals arrivals(limit);
    for (const size_t size : sizes) arrivals.count(size);
    Message message;
    std::string head(sizes[0], '\0');
    message.body.resize(sizes[1]);
    iovec values[] = {memory_of(head), memory_of(message.body)};
    socket.receive(values);

    const auto fields = decode(head, {}).toTuple();
    message.name = fields->elements().at(0).toStringRef();
    for (const c10::IValue& outline : fields->elements().at(1).toTupleRef().elements())
      message.tensors.push_back(arrivals.make(outline));
    char whole = 0;
    std::vector<iovec> blocks;
    for (const at::Tensor& block : arrivals.blocks) blocks.push_back(memory_of(block));
    blocks.push_back({&whole, 1});
    socket.receive(blocks);
    if (whole == 1) return message;
  }
}

}  // namespace scriptoptim::server
