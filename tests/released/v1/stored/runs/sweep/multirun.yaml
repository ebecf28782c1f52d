hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: runs/sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: qgrad
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: "Train a network with fewer bits.\n\n  qgrad [KEY=VALUE ...]       \
      \      train once\n  qgrad -m KEY=A,B [...]            train once per combination\n\
      \  qgrad sites [KEY=VALUE ...]       show what would be quantized, without training\n\
      \  qgrad report DIR                  tabulate and plot a run or a sweep\n  qgrad\
      \ formats [NAME ...]          show the range, step and bits of number formats\n\
      \  qgrad --hydra-help                Hydra's own flags, such as --config-dir\n\
      \n== Groups: choose with GROUP=NAME ==\n\n$APP_CONFIG_GROUPS\n== Settings: change\
      \ with a.b=VALUE, add with +a.b=VALUE ==\n\n$CONFIG\n"
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: INFO
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  callbacks:
    sweep_table:
      _target_: qgrad.config.sweep.SweepStart
  env: {}
  mode: MULTIRUN
  searchpath: []
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir=runs/sweep
    - hydra.mode=MULTIRUN
    task:
    - seed=0
    - model=mlp
    - model.hidden=[6]
    - data.limit=128
    - trainer.batch_size=32
    - trainer.measure_every=5
    - trainer.device=cpu
    - trainer.epochs=1
    - quantizer=fixed16,fp8
    - logger=none
  job:
    name: qgrad
    chdir: null
    override_dirname: data.limit=128,logger=none,model.hidden=[6],model=mlp,quantizer=fixed16,fp8,seed=0,trainer.batch_size=32,trainer.device=cpu,trainer.epochs=1,trainer.measure_every=5
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /project
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: qgrad.conf
      schema: pkg
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: null
      search: null
      launcher: null
      logger: none
      method: train
      buffers: none
      updates: none
      policy: all
      quantizer: fixed16
      codec@quantizer.backward: fixed_point
      codec@quantizer.forward: fixed_point
      scheduler: none
      optimizer: sgd
      data: digits
      model: mlp
      hydra/env: default
      hydra/callbacks: sweep_table
      hydra/job_logging: none
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
imports: []
saved: null
model:
  kind: mlp
  hidden:
  - 6
  dropout: 0.0
data:
  kind: digits
  val_share: 0.1
  limit: 128
  normalize: true
optimizer:
  kind: sgd
  lr: 0.02
  momentum: 0.9
  weight_decay: 0.0
  nesterov: false
scheduler:
  kind: none
method:
  kind: train
  checkpoint: null
logger:
  kind: none
trainer:
  epochs: 1
  max_steps: null
  batch_size: 32
  accumulate: 1
  reduction: mean
  clip_norm: null
  loss_scale: 1.0
  average_from: null
  average_every: 1
  average_decay: null
  measure_every: 5
  validate_every: null
  checkpoint_every: null
  checkpoint_minutes: 5.0
  resume: null
  save_packed: false
  export_integers: false
  device: cpu
  threads: null
  workers: 0
  compile: false
exchange:
  codec: null
  error_feedback: true
objectives: []
quantizer:
  zero_clipped_grad: auto
  forward:
    kind: fixed_point
    int_bits: 4
    frac_bits: 12
    rounding: nearest
    random_bits: null
    scale: null
    scale_rule: float32
    keep_positive: false
    signed: true
    overflow: saturate
  backward:
    kind: fixed_point
    int_bits: 4
    frac_bits: 12
    rounding: stochastic
    random_bits: null
    scale: null
    scale_rule: float32
    keep_positive: false
    signed: true
    overflow: saturate
policy:
  default:
    weight: forward
    bias: forward
    input: null
    output: both
    matmuls: null
    accumulate: null
    chunk: null
  rules: {}
  replace: {}
  fold_bn: false
  loss: null
  schedule: {}
updates:
  weights: null
  grads: null
  accumulator: null
  grad_scale: 1.0
  packed: false
  groups: {}
buffers:
  default: null
vars: {}
