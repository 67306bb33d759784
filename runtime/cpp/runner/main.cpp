#include <algorithm>
#include <csignal>
#include <cstdio>

#include "embed/message.h"
#include "runner/input_error.h"
#include "runner/output.h"
#include "runner/train.h"
#include "server/serve.h"

namespace scriptoptim {
namespace {

constexpr char kUsage[] = R"(usage: scriptoptim-run train JOB --data FILE --out FILE [flags]
       scriptoptim-run serve ARTIFACT [flags]

train: trains a job from scriptoptim.save on tensors from torch.save
  --data FILE               a tuple, list or dict of tensors: the inputs, then the target
  --out FILE                the trained job, and the checkpoints; pass a checkpoint as JOB to resume
  --epochs 1
  --batch-size 32           under torchrun --no-python, the ranks split it
  --seed 0                  of shuffling and dropout
  --no-shuffle
  --eval FILE               data to report loss and accuracy on after each epoch
  --checkpoint-every STEPS

serve: a parameter server for scriptoptim.distributed.connect
  --listen 127.0.0.1:29500  port 0 picks a free one
  --checkpoint FILE         resumed from, if it exists
  --checkpoint-every STEPS
  --token-file FILE         required on any address but loopback
  --consistency serialized  or hogwild

both:
  --kernel auto             or native, portable
  --device cpu
  --threads N

Stdout is JSON lines. Status 2 means bad usage or input.
)";

int run(const std::vector<std::string>& args) {
  if (args.empty()) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  if (std::ranges::any_of(args, [](const std::string& arg) { return arg == "--help" || arg == "-h"; })) {
    std::fputs(kUsage, stdout);
    return 0;
  }
  const std::vector<std::string> rest(args.begin() + 1, args.end());
  if (args[0] == "train") return train(rest);
  if (args[0] == "serve") return serve(rest);
  throw InputError("unknown command '" + args[0] + "'; the commands are train and serve");
}

}  // namespace
}  // namespace scriptoptim

int main(int argc, char** argv) {
  // A closed pipe or socket, or a limit on file size, must fail one write and not end the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return scriptoptim::run({argv + 1, argv + argc});
  } catch (const scriptoptim::InputError& error) {
    scriptoptim::note(error.what());
    return 2;
  } catch (const std::exception& error) {
    scriptoptim::note(scriptoptim::message_of(error));
    return 1;
  }
}
