// How max pooling shares out its windows among threads.
#pragma once

#include "core/window.h"

namespace unpool::cuda {

constexpr int kMaxPoolThreads = 512;
constexpr int kMaxSmallTaps = 64;

// A block has `groups` x `beside` windows, and `team` threads for each. Threads that are beside one
// another take neighbouring channels. `parts` blocks share each window.
struct LaunchConfig {
  int beside, team, groups, parts;
};

// In one window, inside the plane.
int most_taps(const Windows& windows);

// Where a window takes whole rows, makes those rows and the axis above them one axis.
void join_whole_rows(Job& job, Windows& windows);

// `items` threads would do with one to a window; `inner` of them go along the channels.
// `folded` threads have one result each to merge, so that more of them pay.
LaunchConfig plan_launch(const Windows& windows, int items, int inner, bool folded, int most_parts);

// Whether the windows slide, have at most kMaxSmallTaps taps, and gain nothing from a team.
bool suits_small_pool(const Job& job, const Windows& windows);

// How many outputs along the first axis a walking thread should take; 0 if walking does not pay.
int plan_strip(const Job& job, const Windows& windows, int lanes, bool along_channels);

}  // namespace unpool::cuda
