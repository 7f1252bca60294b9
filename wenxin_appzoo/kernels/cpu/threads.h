// A thread pool. Tasks never share an output, so results do not depend on the number of threads.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "vectors.h"

// Subnormal floats change no result that matters, and are a hundred times slower on x86.
struct NoSubnormals {
#if defined(__x86_64__)
  unsigned before = _mm_getcsr();
  NoSubnormals() { _mm_setcsr(before | 0x8040); }
  ~NoSubnormals() { _mm_setcsr(before); }
#endif
};

class Pool {
 public:
  using Task = std::function<void(Index)>;

  // Never destroyed, as its threads may outlive the interpreter. A forked child starts anew.
  static Pool& shared() {
    static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
    return *pool;
  }

  Index size() const { return size_; }

  void resize(Index threads) {
    std::lock_guard<std::mutex> one_caller(calling_);
    for (size_ = std::min(threads, kMostThreads); started_ < size_; started_++)
      std::thread([this, number = started_] { serve(number); }).detach();
  }

  // Each thread starts on its own run of tasks. So from one kernel to the next it gets the same
  // rows, which are in its own cache. Cores of one processor may share none.
  void run(Index count, const Task& task) {
    std::lock_guard<std::mutex> one_caller(calling_);
    task_ = &task, unfinished_ = count;
    for (Index size = size_, i = size - 1; i >= 0; i--) {
      Range range{uint32_t(divide_up(count * i, size)), uint32_t(divide_up(count * (i + 1), size))};
      shares_[i].left.store(range, std::memory_order_release);
    }
    if (sleepers_) {
      std::lock_guard<std::mutex> lock(sleeping_);
      wake_.notify_all();
    }
    for (work(0); unfinished_;) rest();
    if (out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

 private:
  static constexpr Index kMostThreads = 1024;
  struct alignas(8) Range {
    uint32_t first, end;
  };
  struct alignas(128) Share {
    std::atomic<Range> left{Range{0, 0}};
  };

  // Then it takes the others' last tasks, so nobody waits for a thread that has no core.
  bool work(Index number) {
    [[maybe_unused]] NoSubnormals mode;
    Index done = 0, size = size_;
    for (Index step = 0; step < size; step++) {
      std::atomic<Range>& left = shares_[(number + step) % size].left;
      for (Range r = left; r.first < r.end;) {
        Range rest = step ? Range{r.first, r.end - 1} : Range{r.first + 1, r.end};
        if (!left.compare_exchange_weak(r, rest)) continue;
        try {
          (*task_)(step ? rest.end : r.first);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
        done++, r = rest;
      }
    }
    if (done) unfinished_ -= done;
    return done;
  }

  static void rest() {
#if defined(__x86_64__)
    for (int i = 0; i < 32; i++) _mm_pause();
#endif
    std::this_thread::yield();
  }

  // Stays awake from one operation or token to the next, and then leaves the core to others.
  void serve(Index number) {
    using Clock = std::chrono::steady_clock;
    for (auto busy = Clock::now();; rest()) {
      if (number < size_ && unfinished_ && work(number)) busy = Clock::now();
      if (Clock::now() - busy < std::chrono::milliseconds(4)) continue;
      std::unique_lock<std::mutex> lock(sleeping_);
      sleepers_++;
      wake_.wait(lock, [&] { return number < size_ && unfinished_; });
      sleepers_--;
      busy = Clock::now();
    }
  }

  std::mutex calling_, sleeping_;
  std::condition_variable wake_;
  const Task* task_ = nullptr;
  Index started_ = 1;
  std::atomic<Index> size_{1}, unfinished_{0}, sleepers_{0};
  std::atomic<bool> out_of_memory_{false};
  Share shares_[kMostThreads];
};

inline void set_threads(Index threads) { Pool::shared().resize(threads); }
inline void in_parallel(Index count, const Pool::Task& task) {
  if (count > 1) return Pool::shared().run(count, task);
  [[maybe_unused]] NoSubnormals mode;
  if (count) task(0);
}

template <class Visit>
void each_row(Index rows, Index width, Visit visit) {
  Index step = divide_up(1 << 14, width + 1);
  in_parallel(divide_up(rows, step), [&](Index task) {
    for (Index row = task * step; row < std::min(rows, (task + 1) * step); row++) visit(row);
  });
}

// A flat array, a piece at a time: visit(start, length).
constexpr Index kPiece = 1 << 14;
template <class Visit>
void each_piece(Index size, Visit visit) {
  in_parallel(divide_up(size, kPiece),
              [&](Index i) { visit(i * kPiece, std::min(kPiece, size - i * kPiece)); });
}

// Aligned memory that one thread keeps from task to task.
class Scratch {
 public:
  float* floats(Index count) {
    if (Index(vectors_.size()) * kLanes < count) vectors_.resize(divide_up(count, kLanes));
    return reinterpret_cast<float*>(vectors_.data());
  }

 private:
  std::vector<Vec> vectors_;
};
