#include "server/serve.h"

#include <malloc.h>
#include <sys/resource.h>

#include "runner/artifact.h"
#include "runner/signals.h"
#include "server/claim.h"
#include "server/shard.h"
#include "server/trainers.h"

namespace scriptoptim {
namespace {

using namespace server;

void tune_process() {
  // A trainer takes about ten descriptors.
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
#ifdef __GLIBC__
  // Every request allocates the same buffers. Mapped afresh each time, their page faults cost more than the
  // step. One arena lets all threads reuse them.
  ::mallopt(M_ARENA_MAX, 1);
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

// A checkpoint of some other model would be served in the artifact's place, with no sign of it.
void check_same_model(const Optimizer& resumed, const std::string& checkpoint, const Flags& flags) {
  const Optimizer original =
      as_input_error([&] { return Optimizer(flags.file(), {Kernel::Portable, c10::kCPU}); });
  const auto alike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.scalar_type() == b.scalar_type();
  };
  if (!std::ranges::equal(original.params(), resumed.params(), alike)) {
    throw InputError(checkpoint + " is not a checkpoint of " + flags.file() +
                     ": their parameters differ in number, shape or dtype");
  }
}

}  // namespace

int serve(const std::vector<std::string>& args) {
  const Flags flags(args, "ARTIFACT",
                    {"--listen", "--checkpoint", "--checkpoint-every", "--token-file", "--consistency"});
  const Shard::Options options{device_of(flags),
                               flags.choice("--consistency", {"serialized", "hogwild"}) == "serialized",
                               flags.text("--checkpoint"), flags.integer("--checkpoint-every", 0, 1)};
  if (options.checkpoint_every > 0 && !options.checkpoint) {
    throw InputError("--checkpoint-every needs --checkpoint");
  }
  const Address address = Address::parse(flags.text("--listen").value_or("127.0.0.1:29500"));
  const std::string token = flags.has("--token-file") ? read_token(flags.required("--token-file")) : "";
  if (token.empty() && !address.is_loopback()) {
    throw InputError("--listen " + address.str() + " is not a loopback address, so it needs --token-file");
  }
  std::optional<Claim> claim;
  if (options.checkpoint) {
    check_writable(*options.checkpoint);
    claim.emplace(*options.checkpoint);
  }

  const bool resumed = options.checkpoint && std::filesystem::exists(*options.checkpoint);
  const Optimizer optimizer = load_artifact(resumed ? *options.checkpoint : flags.file(), flags);
  if (resumed) {
    check_same_model(optimizer, *options.checkpoint, flags);
    note("resuming from " + *options.checkpoint + " at step " + std::to_string(optimizer.steps()));
  }

  tune_process();
  catch_stop_signals();
  Shard shard(optimizer, options);
  Trainers trainers(shard);
  auto listener = Socket::listen(address);
  JsonLine()
      .add("listening", listener->local().str())
      .add("steps", optimizer.steps())
      .add("resumed", resumed)
      .add("kernel", optimizer.kernel())
      .print();
  keep_door(*listener, token, std::bind_front(&Trainers::add, &trainers));
  listener.reset();

  // Every connection is closed by now, so a step that this misses is one that was never acknowledged.
  if (options.checkpoint) shard.checkpoint();
  JsonLine().add("stopped", true).add("steps", optimizer.steps()).print();
  return 0;
}

}  // namespace scriptoptim
