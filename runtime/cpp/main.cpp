#include <algorithm>
#include <csignal>
#include <cstdio>

#include "common/input_error.h"
#include "common/output.h"
#include "deploy/commands.h"
#include "embed/message.h"
#include "server/serve.h"
#include "server/status.h"
#include "train/train.h"

namespace scriptoptim {
namespace {

constexpr char kUsage[] = R"(usage: scriptoptim-run train   JOB --data PATH --out FILE [flags]
       scriptoptim-run eval    JOB --data PATH [flags]
       scriptoptim-run predict JOB --data PATH --out FILE [flags]
       scriptoptim-run export  JOB --out FILE [flags]
       scriptoptim-run serve   ARTIFACT [flags]
       scriptoptim-run status  HOST:PORT [--token-file FILE]

train, eval and predict: run a job from scriptoptim.save on tensors
  --data PATH               a safetensors or torch.save file, or a folder of them; may be repeated
  --columns NAME,...        which named tensors to take: the inputs in order, then the target
  --batch-size 32           under torchrun --no-python, the ranks of train split it

train:
  --out FILE                the trained job, and the checkpoints; pass a checkpoint as JOB to resume
  --epochs 1
  --accumulate 1            batches for each step
  --drop-last               leaves out an epoch's last batch if it is short
  --set [GROUP.]OPTION=VALUE  changes an option, as in lr=1e-4; may be repeated
  --seed 0                  of shuffling and dropout
  --no-shuffle
  --checkpoint-every STEPS
  --eval PATH               data to report loss and accuracy on after each epoch; may be repeated
  --keep-best FILE          the job after the epoch with the least eval_loss
  --patience EPOCHS         stops once eval_loss has not fallen for so long

eval: prints the loss, and a classifier's accuracy

predict:
  --out FILE                the model's outputs, as safetensors

export:
  --out FILE                the model's weights, as safetensors for load_state_dict
  --trainable               only those that the optimizer steps, and buffers that have changed
  --prefix OLD=NEW          renames those that start with OLD; may be repeated

serve: a parameter server for scriptoptim.distributed.connect
  --listen 127.0.0.1:29500  port 0 picks a free one
  --checkpoint FILE         resumed from, if it exists
  --checkpoint-every STEPS
  --token-file FILE         without it only this user can join, and only on loopback
  --consistency serialized  or hogwild

status: prints a server's description

all:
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
  if (args[0] == "eval") return run_eval(rest);
  if (args[0] == "predict") return run_predict(rest);
  if (args[0] == "export") return run_export(rest);
  if (args[0] == "serve") return server::serve(rest);
  if (args[0] == "status") return server::status(rest);
  throw InputError("unknown command '" + args[0] +
                   "'; the commands are train, eval, predict, export, serve and status. `scriptoptim` has "
                   "build and inspect");
}

}  // namespace
}  // namespace scriptoptim

int main(int argc, char** argv) {
  // A closed pipe or socket, or a limit on file size, must fail one write and not end the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const int status = scriptoptim::run({argv + 1, argv + argc});
    if (status == 0) scriptoptim::check_stdout();
    return status;
  } catch (const scriptoptim::InputError& error) {
    scriptoptim::note(error.what());
    return 2;
  } catch (const std::exception& error) {
    scriptoptim::note(scriptoptim::message_of(error));
    return 1;
  }
}
