// Tells a busy machine from a quiet one, by the time that OpenMP's loops lose to threads without a core.
#pragma once

#include <algorithm>
#include <chrono>

namespace yk::YK_ISA {

// All times here count only while a loop runs, so a server that is called once a minute remembers as well as
// one that never rests.
class Stalls {
 public:
  using Seconds = std::chrono::duration<double>;

  static constexpr Seconds kWaking{500e-6};  // a sleeping thread may take so long to start on a free core

  bool is_busy() const { return busy_for_ > Seconds::zero(); }

  // OpenMP's threads ran a loop in `total`, of which the caller spent `lost` waiting for one without a core.
  void after_openmp(Seconds total, Seconds lost) {
    lost_ = std::max(Seconds::zero(), lost_ + (lost > kWaking ? lost : Seconds::zero()) - kBearable * total);
    period_ = std::max(kShortestPeriod, period_ - kForgetting * total);
    if (lost_ < kMostLost) return;
    lost_ = kMostLost / 2;
    busy_for_ = period_;
    period_ = std::min(2 * period_, kLongestPeriod);
  }

  void after_helpers(Seconds total) { busy_for_ -= total; }

  void set_busy_for(Seconds period) { busy_for_ = period; }

 private:
  static constexpr Seconds kMostLost{6e-3};
  static constexpr double kBearable = 0.1;  // the share of the time that may be lost
  // Each return to OpenMP's threads costs a stall or two, so returns grow rarer while the machine stays busy.
  // They must not be too rare: once it is quiet again, helpers and PyTorch's spinning threads hinder each
  // other.
  static constexpr Seconds kShortestPeriod{0.05}, kLongestPeriod{0.4};
  static constexpr double kForgetting = 1;  // by how much the period shrinks in each quiet second

  Seconds lost_{}, busy_for_{}, period_ = kShortestPeriod;
};

}  // namespace yk::YK_ISA
