name: Report a problem
description: A program fails on the GPU, gives a wrong result, or is slower than you expect.
body:
  - type: markdown
    attributes:
      value: >-
        This report will be public. The output below can contain the names of your folders and
        files, so remove any that you would rather keep private.
  - type: textarea
    id: problem
    attributes:
      label: What happened?
      description: >-
        Say what you expected and what you got, with the whole error message if there was one. Does
        the same program work on the CPU?
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `mpsshim doctor --json`
      description: >-
        Run that command in the environment where the problem occurs. In a notebook, run
        `import sys` and then `!{sys.executable} -m mpsshim doctor --json`. If it fails, paste its
        error instead.
      render: json
    validations:
      required: true
  - type: textarea
    id: summary
    attributes:
      label: The summary
      description: >-
        Paste what mpsshim printed at the end of the run, or after the notebook cell. Leave this
        empty if it printed nothing.
      render: text
  - type: textarea
    id: script
    attributes:
      label: A small script that shows the problem
      description: >-
        The best script is short and makes up its own data. Include the command that runs it, with
        any `MPSSHIM` variables.
      render: python
