#pragma once

#include <atomic>
#include <cstdio>
#include <string>

inline std::atomic<int> failures = 0;

inline void expect(bool holds, const std::string& claim) {
  if (!holds) ++failures, std::printf("FAILED: %s\n", claim.c_str());
}
