"""Turns a step's gradients into an update of the weights.

- `optimizer`: the update itself. It computes the global gradient norm, clips the gradients, and
  steps each `torch_optimizer`.
- `whole_tensors`: shows a function of the user's the whole gradients, on any layout.
- `groups`: freezes parameters, and sorts the others into parameter groups.
- `schedule`, `lr_scheduler`, `warmup_decay` and `deepspeed_schedulers`: each step's learning rate.
- `validation_history`: the past evaluations, for plateau schedules and `stop`.
- `loss_scaling`: the factor that multiplies the loss before the backward pass.
- `skip_step`: skips an update whose gradient norm is not finite, or is a spike.
- `ema`: an exponential moving average of the weights.
- `row_optimizer`: sparse optimizers for embedding tables.
- `bf16_adamw`: AdamW with stochastically rounded moments in bf16.
- `muon`: the Muon optimizer, for any parallel layout.
"""
