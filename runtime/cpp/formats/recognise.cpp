#include "formats/recognise.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace scriptoptim {
namespace {

bool is_text(std::string_view bytes) {
  return std::ranges::all_of(
      bytes, [](unsigned char byte) { return byte >= 0x20 || ('\t' <= byte && byte <= '\r'); });
}

// The name of a zip file's first record: section 4.3.7 of the format's specification.
std::string_view first_record(std::string_view zip) {
  if (zip.size() < 30) return {};
  return zip.substr(30, static_cast<unsigned char>(zip[26]) | static_cast<unsigned char>(zip[27]) << 8);
}

[[noreturn]] void refuse_format(const std::string& format, const std::string& reader) {
  throw std::runtime_error(
      "it is " + format + ", not a PyTorch file or safetensors; read it with " + reader +
      R"(, and save its arrays with safetensors.numpy.save_file({"x": x, "y": y}, path))");
}

}  // namespace

FileFormat format_of(std::string_view file, std::string_view name) {
  if (file.empty()) throw std::runtime_error("it is empty");
  const bool is_zip = file.starts_with("PK\3\4");
  // A header's length can begin as any other format does, so this comes first.
  const bool has_length = file.size() >= 8 && file.substr(4, 4).find_first_not_of('\0') == file.npos;
  const size_t start = file.find_first_not_of(" \t\r\n", 8);
  if (start != file.npos && file[start] == '{' && (has_length || name.ends_with(".safetensors")) &&
      !is_text(file.substr(0, 8)))
    return FileFormat::Safetensors;
  if (is_zip && first_record(file).ends_with(".npy")) refuse_format("a NumPy npz file", "numpy.load");
  if (is_zip && first_record(file).ends_with(".csv")) refuse_format("zipped CSV", "pandas.read_csv");
  if (is_zip && name.ends_with(".xlsx")) refuse_format("an Excel workbook", "pandas.read_excel");
  if (is_zip) return FileFormat::TorchSave;
  if (file.starts_with("\x93NUMPY")) refuse_format("a NumPy npy file", "numpy.load");
  if (file.starts_with("PAR1")) refuse_format("a Parquet file", "pandas.read_parquet");
  if (file.starts_with("ARROW1") || file.starts_with("\xff\xff\xff\xff"))
    refuse_format("an Arrow file", "pyarrow.ipc");
  if (file.starts_with("\x89HDF")) refuse_format("an HDF5 file", "h5py");
  if (file.starts_with("\x1f\x8b")) throw std::runtime_error("it is compressed with gzip; unpack it first");
  if (file.starts_with("version https://git-lfs"))
    throw std::runtime_error("it is a Git LFS pointer, in place of the file; run git lfs pull");
  if (is_text(file.substr(0, 512)) && (file.starts_with('{') || file.starts_with('[')))
    refuse_format("JSON", "pandas.read_json");
  // UTF-16, as spreadsheets write it, begins with this mark.
  if (is_text(file.substr(0, 512)) || file.starts_with("\xff\xfe"))
    refuse_format("CSV or other text", "pandas.read_csv");
  // The one that can say best what is wrong with it.
  if (name.ends_with(".safetensors")) return FileFormat::Safetensors;
  if (file.starts_with('\x80')) return FileFormat::TorchSave;
  throw std::runtime_error("it is not a PyTorch file or safetensors");
}

}  // namespace scriptoptim
