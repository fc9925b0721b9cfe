# For fine-tuning a pretrained model, such as OPUS-MT, NLLB, T5 or a small language model. Add --finetune.
# The learning rate follows from the model's family, and from whether it is trained whole or with LoRA.
amp: true
amp_level: O2
global_batch_size: 1024  # target tokens
max_seq_len: 250
term_augmentation: 0.1

optimizer: adamw
optimizer_betas: 0.9:0.98
gradient_clipping_type: norm
learning_rate_warmup: 30
learning_rate_scheduler_type: linear-decay
max_num_epochs: 2

decode_and_evaluate: 200
optimized_metric: bleu
keep_last_params: 2
