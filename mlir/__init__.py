"""(Problem, Config, Target) -> MLIR. Importing anything below this package imports the compiler."""
