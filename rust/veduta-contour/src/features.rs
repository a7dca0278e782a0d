//! The 21,350 features of a 35×35 window, each the difference of two bytes of the channels.
//!
//! Feature `(c · 35 + y) · 35 + x` is channel c at (x, y) of the window, minus a plane of zeros.
//! Feature `17150 + c · 300 + p` is the p-th pair (i < j, ordered by i, then j) of the 5×5 cells
//! at offsets −12, −6, …, 12 from the centre: cell i's mean of channel c minus cell j's.

use std::sync::LazyLock;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

/// The number of colour, gradient and orientation channels.
pub const CHANNEL_COUNT: usize = 14;
/// The number of planes: the channels, their 9×9 means, and a plane of zeros.
pub const PLANE_COUNT: usize = 2 * CHANNEL_COUNT + 1;
/// The radius of a window, in pixels.
pub const RADIUS: usize = 17;
/// The side of a window, in pixels.
pub const WINDOW_SIZE: usize = 2 * RADIUS + 1;
/// The number of channel lookup and self-similarity features.
pub const FEATURE_COUNT: usize =
    CHANNEL_COUNT * (WINDOW_SIZE * WINDOW_SIZE + CELL_COUNT * (CELL_COUNT - 1) / 2);

const CELL_COUNT: usize = 25;

/// The position of a byte in a window, whose planes are interleaved row by row.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    line: u16,
    x: u16,
}

impl Probe {
    fn new(plane: usize, x: usize, y: usize) -> Self {
        Self {
            line: (y * PLANE_COUNT + plane) as u16,
            x: x as u16,
        }
    }

    /// The offset from the window's first byte, for lines of `stride` bytes.
    #[inline(always)]
    pub fn offset(self, stride: usize) -> usize {
        usize::from(self.line) * stride + usize::from(self.x)
    }
}

/// The two probes of every feature, whose value is the first minus the second.
pub(crate) static PROBES: LazyLock<Vec<[Probe; 2]>> = LazyLock::new(|| {
    let zero = Probe::new(PLANE_COUNT - 1, RADIUS, RADIUS);
    let mut probes = Vec::with_capacity(FEATURE_COUNT);
    for channel in 0..CHANNEL_COUNT {
        let build_lookup = |pixel| {
            [
                Probe::new(channel, pixel % WINDOW_SIZE, pixel / WINDOW_SIZE),
                zero,
            ]
        };
        probes.extend((0..WINDOW_SIZE * WINDOW_SIZE).map(build_lookup));
    }
    for plane in CHANNEL_COUNT..2 * CHANNEL_COUNT {
        let build_cell_probe =
            |i: usize| Probe::new(plane, RADIUS - 12 + i % 5 * 6, RADIUS - 12 + i / 5 * 6);
        for first in 0..CELL_COUNT {
            probes.extend(
                (first + 1..CELL_COUNT)
                    .map(|second| [build_cell_probe(first), build_cell_probe(second)]),
            );
        }
    }
    probes
});

/// Returns the offsets of every feature's two probes, for lines of `stride` bytes.
#[simd]
pub(crate) fn compute_probe_offsets<S: Simd>(_: S, stride: usize) -> Vec<[u32; 2]> {
    let mut offsets = vec![[0; 2]; FEATURE_COUNT];
    for (offset, probe) in offsets
        .as_flattened_mut()
        .iter_mut()
        .zip(PROBES.as_flattened())
    {
        *offset = probe.offset(stride) as u32;
    }
    offsets
}
