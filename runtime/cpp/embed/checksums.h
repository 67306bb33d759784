#pragma once

#include <istream>

#include "embed/archive.h"

namespace scriptoptim {

// Throws std::runtime_error if the zip file lists a size that no record of an archive can have. torch's
// reader allocates whatever is listed, so this comes first.
void check_record_sizes(std::istream& file);

// Holds each record of `archive` to the CRC that the zip file `file` lists for it, which torch does not.
// Throws std::runtime_error if one differs. A CRC of 0 passes: torch writes that when checksums are off.
void verify_checksums(std::istream& file, caffe2::serialize::PyTorchStreamReader& archive);

}  // namespace scriptoptim
