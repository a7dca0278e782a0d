//! Image rows converted to f32 planes, the input of the per-pixel float kernels.

use fearless_simd::prelude::*;
use veduta_kernels::{LANES, pad_length};

use crate::ImageView;

/// A row and its two neighbours, for each of `CHANNELS`. Edge pixels are replicated.
pub(crate) struct RowWindow<'a, const CHANNELS: usize> {
    image: ImageView<'a>,
    /// The rows above, at and below the centre. Pixel x is at `LANES + x`.
    rows: [[Vec<f32>; CHANNELS]; 3],
    centre_row: Option<usize>,
}

impl<'a, const CHANNELS: usize> RowWindow<'a, CHANNELS> {
    /// A grey `image` fills every channel; an RGB one requires `CHANNELS` to be 3.
    pub fn new(image: ImageView<'a>) -> Self {
        assert!(image.channels() <= CHANNELS);
        let allocate_plane = |_| vec![0.0; pad_length(image.width()) + 2 * LANES];
        Self {
            image,
            rows: std::array::from_fn(|_| std::array::from_fn(allocate_plane)),
            centre_row: None,
        }
    }

    /// Centres the window on row `y`. If `y` is the next row, only one row is converted.
    #[inline(always)]
    pub fn move_to_row(&mut self, y: usize) {
        let is_next_row = self
            .centre_row
            .replace(y)
            .is_some_and(|centre_row| centre_row + 1 == y);
        self.rows.swap(0, 1);
        self.rows.swap(1, 2);
        for row_index in if is_next_row { 2..3 } else { 0..3 } {
            let source = self.image.row(
                (y + row_index)
                    .saturating_sub(1)
                    .min(self.image.height() - 1),
            );
            let width = self.image.width();
            match &mut self.rows[row_index][..] {
                [red, green, blue] if self.image.channels() == 3 => {
                    deinterleave_rgb(
                        source,
                        &mut red[LANES..],
                        &mut green[LANES..],
                        &mut blue[LANES..],
                    );
                }
                planes => {
                    for plane in planes {
                        for (value, &byte) in plane[LANES..].iter_mut().zip(source) {
                            *value = f32::from(byte);
                        }
                    }
                }
            }
            for plane in &mut self.rows[row_index] {
                plane[LANES - 1] = plane[LANES];
                plane[LANES + width] = plane[LANES + width - 1];
            }
        }
    }

    /// The 3×3 neighbourhoods of the centre row.
    #[inline(always)]
    pub fn neighbourhoods(&self) -> Neighbourhoods<'_, CHANNELS> {
        let length = self.rows[0][0].len();
        let mut rows = [[&[][..]; CHANNELS]; 3];
        for row_index in 0..3 {
            for channel in 0..CHANNELS {
                rows[row_index][channel] = &self.rows[row_index][channel][..length];
            }
        }
        Neighbourhoods(rows)
    }
}

#[inline(always)]
fn deinterleave_rgb(source: &[u8], red: &mut [f32], green: &mut [f32], blue: &mut [f32]) {
    let pixels = source.as_chunks::<3>().0;
    let (red, green, blue) = (
        &mut red[..pixels.len()],
        &mut green[..pixels.len()],
        &mut blue[..pixels.len()],
    );
    for x in 0..pixels.len() {
        red[x] = f32::from(pixels[x][0]);
        green[x] = f32::from(pixels[x][1]);
        blue[x] = f32::from(pixels[x][2]);
    }
}

/// SIMD loads around the centre row of a [`RowWindow`].
#[derive(Clone, Copy)]
pub(crate) struct Neighbourhoods<'a, const CHANNELS: usize>([[&'a [f32]; CHANNELS]; 3]);

impl<const CHANNELS: usize> Neighbourhoods<'_, CHANNELS> {
    /// Loads the vector of pixels that starts at `x`, shifted by `dx` and `dy` in −1..=1.
    #[inline(always)]
    pub fn load_shifted<S: Simd>(
        &self,
        simd: S,
        channel: usize,
        x: usize,
        dx: isize,
        dy: isize,
    ) -> S::f32s {
        let span = &self.0[(1 + dy) as usize][channel][LANES + x - 1..][..S::f32s::LEN + 2];
        S::f32s::from_slice(simd, &span[(1 + dx) as usize..][..S::f32s::LEN])
    }

    /// Returns the central differences along x and y, not divided by two.
    #[inline(always)]
    pub fn compute_gradient<S: Simd>(
        &self,
        simd: S,
        channel: usize,
        x: usize,
    ) -> (S::f32s, S::f32s) {
        (
            self.load_shifted(simd, channel, x, 1, 0) - self.load_shifted(simd, channel, x, -1, 0),
            self.load_shifted(simd, channel, x, 0, 1) - self.load_shifted(simd, channel, x, 0, -1),
        )
    }
}
