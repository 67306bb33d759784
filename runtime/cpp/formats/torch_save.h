#pragma once

#include <string_view>

#include "formats/listing.h"

namespace scriptoptim {

inline constexpr char kHowToSave[] =
    "; save a tuple, list or dict of dense tensors, as in torch.save((inputs, targets), path)";

// Reads the pickle that torch.save or libtorch writes for a tensor, or for a tuple, list or dict of them. The
// entries lack their storages, which are the archive's records "data/" + storage_key.
Listing list_torch_save(std::string_view pickle);

}  // namespace scriptoptim
