# The quick checks. `nox -s lint` adds the types and the import rules.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: &ruff ["ruff==0.17.8"] # as in pyproject.toml
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: *ruff
        types_or: [python, pyi, markdown]
        require_serial: true
      - id: conflict-markers
        name: no merge conflict markers
        entry: "^(<{7}|>{7}) "
        language: pygrep
        types: [text]
