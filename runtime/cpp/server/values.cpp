#include "server/values.h"

#include <ATen/core/jit_type.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace scriptoptim::server {
namespace {

static_assert(std::endian::native == std::endian::little);

struct ValueWriter {
  template <typename Number>
  void number(Number value) {
    static_assert(sizeof value == 8);
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  template <typename Number>
  void tagged(char tag, Number value) {
    bytes += tag;
    number(value);
  }

  void sequence(char tag, c10::ArrayRef<c10::IValue> items) {
    tagged(tag, items.size());
    for (const c10::IValue& item : items) write(item);
  }

  void write(const c10::IValue& value) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      bytes += 'n';
    } else if (value.isTensor()) {
      bytes += 't';
      tensors.push_back(value.toTensor());
    } else if (value.isBool()) {
      bytes += value.toBool() ? 'y' : 'x';
    } else if (value.isInt()) {
      tagged('i', value.toInt());
    } else if (value.isDouble()) {
      tagged('f', value.toDouble());
    } else if (value.isComplexDouble()) {
      tagged('c', value.toComplexDouble().real());
      number(value.toComplexDouble().imag());
    } else if (value.isString()) {
      tagged('s', value.toStringRef().size());
      bytes += value.toStringRef();
    } else if (value.isIntList()) {
      tagged('I', value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) number(item.toInt());
    } else if (value.isList()) {
      sequence('l', value.toListRef());
    } else if (value.isTuple()) {
      sequence('u', value.toTupleRef().elements().asArrayRef());
    } else {
      TORCH_CHECK_TYPE(value.isGenericDict(), "the result holds a ", value.type()->repr_str(),
                       ", but can hold only tensors, numbers, strings and containers of them");
      tagged('d', value.toGenericDict().size());
      for (const auto& entry : value.toGenericDict()) {
        write(entry.key());
        write(entry.value());
      }
    }
  }

  std::vector<at::Tensor>& tensors;
  std::string bytes = "";
};

// What script would take a container of these for, where no type is declared.
c10::TypePtr common_type(const std::vector<c10::IValue>& items) {
  if (items.empty()) return c10::AnyType::get();
  const auto type_of = [](const c10::IValue& item) { return c10::unshapedType(item.type()); };
  const c10::TypePtr first = type_of(items[0]);
  const bool same = std::ranges::all_of(items, [&](const auto& item) { return *type_of(item) == *first; });
  return same ? first : c10::AnyType::get();
}

c10::IValue list_of(const c10::TypePtr& type, std::vector<c10::IValue> items) {
  c10::impl::GenericList list(type);
  for (c10::IValue& item : items) list.push_back(std::move(item));
  return list;
}

c10::IValue dict_of(const c10::TypePtr& key_type, const c10::TypePtr& value_type,
                    const std::vector<c10::IValue>& keys, const std::vector<c10::IValue>& values) {
  c10::impl::GenericDict dict(key_type, value_type);
  for (size_t i = 0; i < keys.size(); ++i) dict.insert_or_assign(keys[i], values[i]);
  return dict;
}

struct ValueReader {
  std::string_view take(size_t count) {
    TORCH_CHECK_VALUE(count <= rest.size(), "a message is cut short");
    return std::exchange(rest, rest.substr(count)).substr(0, count);
  }

  template <typename Number>
  Number number() {
    Number value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  c10::IValue read(int depth) {
    TORCH_CHECK_VALUE(depth < 100, "a message is nested more than 100 deep");
    std::vector<c10::IValue> keys, items;
    switch (const char tag = take(1)[0]) {
      case 'n':
        return {};
      case 'y':
      case 'x':
        return tag == 'y';
      case 'i':
        return number<int64_t>();
      case 'f':
        return number<double>();
      case 'c':
        return c10::complex<double>{number<double>(), number<double>()};
      case 's':
        return std::string(take(number<size_t>()));
      case 't':
        TORCH_CHECK_VALUE(!tensors.empty(), "a message lacks a tensor");
        return std::exchange(tensors, tensors.slice(1)).front();
      case 'I':
        for (size_t left = number<size_t>(); left > 0; --left) items.emplace_back(number<int64_t>());
        return list_of(c10::IntType::get(), std::move(items));
      case 'l':
      case 'u':
      case 'd':
        for (size_t left = number<size_t>(); left > 0; --left) {
          if (tag == 'd') keys.push_back(read(depth + 1));
          items.push_back(read(depth + 1));
        }
        if (tag == 'u') return c10::ivalue::Tuple::create(std::move(items));
        if (tag == 'l') return list_of(common_type(items), items);
        return dict_of(common_type(keys), common_type(items), keys, items);
      default:
        TORCH_CHECK_VALUE(false, "a message holds a value of an unknown kind");
    }
  }

  std::string_view rest;
  c10::ArrayRef<at::Tensor> tensors;
};

bool fits(const c10::IValue& value, const c10::TypePtr& type) { return value.type()->isSubtypeOf(*type); }

// False unless all of them fit.
bool fit_all(std::vector<c10::IValue>& items, const c10::TypePtr& type) {
  for (c10::IValue& item : items) item = fitted(item, type);
  return std::ranges::all_of(items, [&](const c10::IValue& item) { return fits(item, type); });
}

}  // namespace

std::string encode(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  ValueWriter writer{tensors};
  writer.write(value);
  return std::move(writer.bytes);
}

c10::IValue decode(const std::string& bytes, const std::vector<at::Tensor>& tensors) {
  return ValueReader{bytes, tensors}.read(0);
}

c10::IValue fitted(const c10::IValue& value, const c10::TypePtr& type) {
  using c10::TypeKind;
  if (fits(value, type)) return value;
  if (type->isUnionType()) {
    for (const c10::TypePtr& choice : type->containedTypes()) {
      if (c10::IValue own = fitted(value, choice); fits(own, choice)) return own;
    }
  }
  if (value.isInt() && type->kind() == TypeKind::FloatType) return static_cast<double>(value.toInt());
  if (value.isList() || value.isTuple()) {
    std::vector<c10::IValue> items =
        value.isList() ? value.toListRef().vec() : value.toTupleRef().elements().asArrayRef().vec();
    if (type->kind() == TypeKind::ListType && fit_all(items, type->containedType(0)))
      return list_of(type->containedType(0), std::move(items));
    if (type->kind() == TypeKind::TupleType && items.size() == type->containedTypeSize()) {
      for (size_t i = 0; i < items.size(); ++i) items[i] = fitted(items[i], type->containedType(i));
      const c10::IValue plain = c10::ivalue::Tuple::create(items);
      // Without the names that a NamedTuple has.
      if (!fits(plain, c10::TupleType::create(type->containedTypes().vec()))) return value;
      return c10::ivalue::Tuple::createNamed(std::move(items), type);
    }
  }
  if (value.isGenericDict() && type->kind() == TypeKind::DictType) {
    std::vector<c10::IValue> keys, items;
    for (const auto& entry : value.toGenericDict()) {
      keys.push_back(entry.key());
      items.push_back(entry.value());
    }
    if (fit_all(keys, type->containedType(0)) && fit_all(items, type->containedType(1)))
      return dict_of(type->containedType(0), type->containedType(1), keys, items);
  }
  return value;
}

}  // namespace scriptoptim::server
