//! Software prefetching.

/// Starts loading `values` into the L2 cache without blocking. A no-op except on x86-64.
///
/// This helps when short bursts of reads alternate with long computations, a pattern that the
/// hardware prefetcher does not detect.
#[inline(always)]
#[allow(unsafe_code, unused_variables)]
pub fn prefetch(values: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    for line in values.chunks(crate::LANES) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and a prefetch has no observable effect.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) }
    }
}
