# For fine-tuning Whisper or a model of the wav2vec2 family. Add --finetune.
# The learning rate follows from the model's family and size, and from whether it is trained whole or with LoRA.
task: speech

amp: true
amp_level: O2
global_batch_size: 2000  # frames
speed_perturbation: 0.1
label_smoothing: 0

optimizer: adamw
optimizer_betas: 0.9:0.98
gradient_clipping_type: norm
learning_rate_warmup: 30
learning_rate_scheduler_type: linear-decay
max_num_epochs: 4

decode_and_evaluate: 32
optimized_metric: wer
keep_last_params: 2
