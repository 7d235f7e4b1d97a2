// Runs layer.h on the CPU, with no Python.
#include "layer.h"

int main() {
  Arena arena;
  const auto in_place = [](const DLTensor* tensor) { return tensor; };
  return run_layer(arena, arena, in_place, in_place) ? 0 : 1;
}
