#include "server/serve.h"

#include <malloc.h>
#include <sys/resource.h>

#include "common/artifact.h"
#include "common/output.h"
#include "common/signals.h"
#include "server/admission.h"
#include "server/buffer_pool.h"
#include "server/checkpoint_lock.h"
#include "server/resume.h"
#include "server/served.h"
#include "server/token.h"
#include "server/trainers.h"

namespace scriptoptim::server {
namespace {

void tune_process(size_t param_bytes) {
  // Trainers, and connections that have yet to give the token, could fill the usual limit.
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  // Room for a push, a pull and a step's temporaries.
  pool_buffers(3 * param_bytes + (16 << 20));
#ifdef __GLIBC__
  // Small tensors come from malloc. With one heap that it does not shrink at once, all threads reuse them.
  ::mallopt(M_ARENA_MAX, 1);
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

}  // namespace

int serve(const std::vector<std::string>& args) {
  const Flags flags(args, "ARTIFACT",
                    {"--listen", "--checkpoint", "--checkpoint-every", "--token-file", "--consistency"});
  const Served::Options options{device_of(flags),
                                flags.choice("--consistency", {"serialized", "hogwild"}) == "serialized",
                                flags.text("--checkpoint"), flags.integer("--checkpoint-every", 0, 1)};
  if (options.checkpoint_every > 0 && !options.checkpoint) {
    throw InputError("--checkpoint-every needs --checkpoint");
  }
  const Address address = Address::parse(flags.text("--listen").value_or("127.0.0.1:29500"));
  const bool shares_token = flags.has("--token-file");
  const std::string token = shares_token ? read_token(flags.required("--token-file")) : random_name();
  if (!shares_token && !address.is_loopback()) {
    throw InputError("--listen " + address.str() + " is not a loopback address, so it needs --token-file");
  }
  std::optional<CheckpointLock> checkpoint_lock;
  if (options.checkpoint) {
    check_writable(*options.checkpoint);
    checkpoint_lock.emplace(*options.checkpoint);
  }

  const bool resumed = options.checkpoint && std::filesystem::exists(*options.checkpoint);
  Optimizer optimizer = load_artifact(resumed ? *options.checkpoint : flags.file(), flags);
  if (resumed) {
    check_is_checkpoint_of(flags.file(), optimizer, *options.checkpoint);
    note("resuming from " + *options.checkpoint + " at step " + std::to_string(optimizer.steps()));
  }

  // An artifact may have been saved for evaluation, and trainers take their gradients at what they pull.
  optimizer.use_average(false);
  tune_process(bytes_of(optimizer.params()));
  catch_stop_signals();
  Served served(optimizer, options);
  auto listener = Socket::bind(address);
  // Before the port opens, as a trainer that has been waiting for it asks for the token at once.
  auto token_desk = shares_token ? nullptr : open_token_desk(listener->local());
  listener->start_listening();
  JsonLine()
      .add("listening", listener->local().str())
      .add("steps", optimizer.steps())
      .add("resumed", resumed)
      .add("kernel", optimizer.kernel())
      .print();
  {
    Trainers trainers(served);
    admit_trainers(*listener, token, token_desk.get(), std::bind_front(&Trainers::add, &trainers));
    listener.reset();
    token_desk.reset();
  }

  // Every connection is closed by now, so a step that this misses is one that was never acknowledged.
  if (options.checkpoint) {
    served.checkpoint().wait();
    if (!served.checkpoint_error().empty()) return 1;
  }
  JsonLine().add("stopped", true).add("steps", optimizer.steps()).print();
  return 0;
}

}  // namespace scriptoptim::server
