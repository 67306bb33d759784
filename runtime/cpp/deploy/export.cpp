#include <filesystem>

#include "common/artifact.h"
#include "common/output.h"
#include "data/paths.h"
#include "deploy/commands.h"
#include "deploy/weights.h"
#include "job/open.h"

namespace scriptoptim {

int run_export(const std::vector<std::string>& args) {
  const Flags flags(args, "JOB", {"--out", "--prefix"}, {"--trainable"});
  std::vector<Renaming> renamings;
  for (const std::string& text : flags.texts("--prefix")) {
    const size_t sign = text.find('=');
    if (sign == text.npos) throw InputError("--prefix is " + in_quotes(text) + ", but must be OLD=NEW");
    renamings.push_back({text.substr(0, sign), text.substr(sign + 1)});
  }
  check_apart(flags, "--out", flags.file(), "the job");
  check_output(flags, "--out");
  prepare_torch();
  const Optimizer job = as_job(load_artifact(flags.file(), flags, /*quiet=*/true), flags.file());

  const std::string out = flags.required("--out");
  const size_t count = export_weights(job, out, flags.has("--trainable"), renamings);
  JsonLine().add("tensors", count).add("bytes", std::filesystem::file_size(out)).print();
  return 0;
}

}  // namespace scriptoptim
