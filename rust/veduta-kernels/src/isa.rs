//! Run-time selection of the instruction set.
//!
//! Kernels dispatch on [`get_level()`]. The environment variable `VEDUTA_SIMD` (`avx2`, `sse4.2`)
//! caps it for a process, and [`with_level`] for the current thread, so that one machine can
//! test and time several paths.

use std::cell::Cell;
use std::sync::LazyLock;

pub use fearless_simd::Level;

static DEFAULT_LEVEL: LazyLock<Level> = LazyLock::new(|| {
    let requested_name = std::env::var("VEDUTA_SIMD").unwrap_or_default();
    detect_levels()
        .into_iter()
        .find(|&level| get_level_name(level) == requested_name)
        .unwrap_or_else(Level::new)
});

thread_local! {
    static LEVEL_OVERRIDE: Cell<Option<Level>> = const { Cell::new(None) };
}

/// Returns the instruction set that kernels should use on this thread.
#[inline]
pub fn get_level() -> Level {
    LEVEL_OVERRIDE.get().unwrap_or_else(|| *DEFAULT_LEVEL)
}

/// Runs `function` with this thread's kernels dispatched to `level`. Other threads are not
/// affected.
pub fn with_level<T>(level: Level, function: impl FnOnce() -> T) -> T {
    let previous = LEVEL_OVERRIDE.replace(Some(level));
    let result = function();
    LEVEL_OVERRIDE.set(previous);
    result
}

/// Returns every instruction set that this CPU supports, fastest first.
pub fn detect_levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let levels = [
        best.as_avx512().map(Level::Avx512),
        best.as_avx2().map(Level::Avx2),
        best.as_sse4_2().map(Level::Sse4_2),
        best.as_sse2().map(Level::Sse2),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let levels = [Some(best)];
    levels.into_iter().flatten().collect()
}

/// Returns the value of `VEDUTA_SIMD` that selects `level`.
pub fn get_level_name(level: Level) -> &'static str {
    match level {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_) => "avx512",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(_) => "avx2",
        #[cfg(target_arch = "x86_64")]
        Level::Sse4_2(_) => "sse4.2",
        #[cfg(target_arch = "aarch64")]
        Level::Neon(_) => "neon",
        _ => "baseline",
    }
}
