// Arguments and results as bytes. Unlike a pickle, these can name no class and no function.
// _client/values.py is the trainer's side.
//
// A value is a letter and then what that calls for. Numbers and counts take 8 bytes, little-endian.
//
//   n None    y True    x False    i int    f float    c complex, as two floats
//   s string: a count of bytes, and those      I list of ints: a count, and those
//   l list, u tuple: a count, and so many values      d dict: a count, and so many keys and values in turn
//   t the next of the message's tensors
#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <vector>

namespace scriptoptim::server {

// Appends the value's tensors to `tensors`. An undefined one becomes None.
std::string encode(const c10::IValue& value, std::vector<at::Tensor>& tensors);

c10::IValue decode(const std::string& bytes, const std::vector<at::Tensor>& tensors);

// `value` as a call from Python would pass it for an argument of that type: an int for a float, a tuple for a
// list, containers with the declared element types. One that does not fit comes back for the call to refuse.
c10::IValue fitted(const c10::IValue& value, const c10::TypePtr& type);

}  // namespace scriptoptim::server
