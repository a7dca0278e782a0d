//! The fourteen channels, as bytes.
//!
//! | Channel | Content | Byte |
//! |---|---|---|
//! | 0 | L of CIE-LUV, from RGB without gamma decoding | 2.55 L |
//! | 1, 2 | u, v | 128 + 175 c / (70 + \|c\|) |
//! | 3, 4–7 | gradient magnitude M, and its components at 0°, 45°, 90°, 135° | 160 √M |
//! | 8, 9–12 | the same after a Gaussian blur of σ = 1.5 | 160 √M |
//! | 13 | M after a blur of σ = 5 | 160 √M |
//!
//! Gradients are halved central differences of whichever of L, u and v (each divided by 270) has
//! the largest, with y down. M is divided by T_5 ∗ M + 0.01, and every channel is smoothed by T_2
//! before quantisation. The photo has reflect padding, so that a region's channels do not depend on
//! how the photo was tiled.

use std::ops::Range;

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_image::ImageView;
use veduta_kernels::{Result, isa, require};

use crate::features::{CHANNEL_COUNT, PLANE_COUNT, RADIUS, WINDOW_SIZE};
use crate::pixelwise::{self, Encoding};
use crate::plane::{Filter, Plane, reflect_index};

/// The summed radii of the widest blur, the gradient, its normalisation and the final smoothing.
const HALO: usize = 8 + 1 + 5 + 2;

/// The planes of a region with a 17-pixel margin, indexed by row, plane and column.
#[derive(Clone, Copy)]
pub struct Channels<'a> {
    bytes: &'a [u8],
    stride: usize,
}

impl<'a> Channels<'a> {
    /// Wraps the output of [`compute_channels`] for a photo that is `width` pixels wide.
    pub fn new(bytes: &'a [u8], width: usize) -> Result<Self> {
        let stride = width + 2 * RADIUS;
        let row_length = stride * PLANE_COUNT;
        require!(
            width > 0
                && bytes.len().is_multiple_of(row_length)
                && bytes.len() >= WINDOW_SIZE * row_length,
            "the channels have the wrong shape for a photo of width {width}"
        );
        require!(bytes.len() < 1 << 31, "the channels exceed 2 GB");
        Ok(Self { bytes, stride })
    }

    /// The region's width and height.
    pub fn size(&self) -> (usize, usize) {
        let rows = self.bytes.len() / (self.stride * PLANE_COUNT);
        (self.stride - 2 * RADIUS, rows - 2 * RADIUS)
    }

    pub(crate) fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// The offset of the first byte of the window centred on pixel (`x`, `y`) of the region.
    pub(crate) fn window_offset(&self, x: usize, y: usize) -> usize {
        y * PLANE_COUNT * self.stride + x
    }
}

/// Returns the planes of a whole photo, of shape (height + 34, 29, width + 34).
pub fn compute_channels(photo: ImageView) -> Vec<u8> {
    let mut workspace = Workspace::default();
    workspace.compute_channels(photo, 0..photo.width(), 0..photo.height());
    workspace.bytes
}

/// Buffers reused between regions, because page faults cost as much as the arithmetic.
#[derive(Default)]
pub(crate) struct Workspace {
    colour: [Plane; 3],
    blurred: [Plane; 3],
    /// The magnitude, the signed weight of the diagonals, and the signed weight of the axes.
    gradient: [Plane; 3],
    /// The normalised magnitude, and its four orientations.
    oriented: [Plane; 5],
    bytes: Vec<u8>,
}

impl Workspace {
    pub fn compute_channels(
        &mut self,
        photo: ImageView,
        xs: Range<usize>,
        ys: Range<usize>,
    ) -> Channels<'_> {
        let stride = xs.len() + 2 * RADIUS;
        self.bytes
            .resize((ys.len() + 2 * RADIUS) * PLANE_COUNT * stride, 0);
        dispatch!(isa::get_level(), simd => fill_workspace(simd, self, photo, xs, ys));
        Channels {
            bytes: &self.bytes,
            stride,
        }
    }
}

#[simd]
fn fill_workspace<S: Simd>(
    simd: S,
    workspace: &mut Workspace,
    photo: ImageView,
    xs: Range<usize>,
    ys: Range<usize>,
) {
    let Workspace {
        colour,
        blurred,
        gradient,
        oriented,
        bytes,
    } = workspace;
    let margin = RADIUS + HALO;
    let (width, height) = (xs.len() + 2 * margin, ys.len() + 2 * margin);
    let colour_count = photo.channels();
    let (colour, blurred) = (&mut colour[..colour_count], &mut blurred[..colour_count]);
    for planes in [&mut *colour, blurred, gradient, oriented] {
        planes
            .iter_mut()
            .for_each(|plane| plane.reshape(width, height));
    }
    read_colour(simd, photo, (xs.start, ys.start), (width, height), colour);

    let stride = width - 2 * HALO;
    let mut line = Plane::default();
    line.reshape(width, 1);
    let line = line.row_mut(0);
    let mut store_channel =
        |plane: &Plane, channel: usize, encoding: Encoding, line: &mut [f32]| {
            let mut smoothing = Filter::<2>::triangle(width);
            for (y, row) in bytes.chunks_exact_mut(PLANE_COUNT * stride).enumerate() {
                smoothing.filter_row(simd, plane, y + HALO, line);
                pixelwise::encode_row(
                    simd,
                    &line[HALO..],
                    encoding,
                    &mut row[channel * stride..][..stride],
                );
            }
        };
    for (channel, plane) in colour.iter().enumerate() {
        let encoding = if channel == 0 {
            Encoding::Lightness
        } else {
            Encoding::Chroma
        };
        store_channel(plane, channel, encoding, line);
    }

    let padded_rows = |radius: usize| HALO - radius..height - HALO + radius;
    for channels in [3..8, 8..13, 13..14] {
        let source = match channels.start {
            3 => &*colour,
            8 => blur_planes(
                simd,
                Filter::<5>::gaussian(1.5, width),
                colour,
                padded_rows(8),
                blurred,
            ),
            _ => blur_planes(
                simd,
                Filter::<8>::gaussian(5.0, width),
                colour,
                padded_rows(8),
                blurred,
            ),
        };
        for y in padded_rows(7) {
            pixelwise::compute_gradient_row(simd, source, y, gradient);
        }
        let mut normaliser = Filter::<5>::triangle(width);
        for y in padded_rows(2) {
            normaliser.filter_row(simd, &gradient[0], y, line);
            pixelwise::split_orientations(simd, gradient, line, y, &mut oriented[..channels.len()]);
        }
        for (plane, channel) in oriented.iter().zip(channels) {
            store_channel(plane, channel, Encoding::Magnitude, line);
        }
    }

    for row in bytes.chunks_exact_mut(PLANE_COUNT * stride) {
        row[colour_count * stride..3 * stride].fill(pixelwise::NEUTRAL_CHROMA);
        row[2 * CHANNEL_COUNT * stride..].fill(0);
    }
    compute_box_means(simd, bytes, stride);
}

#[inline(always)]
fn blur_planes<'a, S: Simd, const FILTER_RADIUS: usize>(
    simd: S,
    mut filter: Filter<FILTER_RADIUS>,
    planes: &[Plane],
    rows: Range<usize>,
    outputs: &'a mut [Plane],
) -> &'a [Plane] {
    for (plane, output) in planes.iter().zip(&mut *outputs) {
        for y in rows.clone() {
            filter.filter_row(simd, plane, y, output.row_mut(y));
        }
    }
    outputs
}

/// Fills the planes with L, u and v (L alone for a grey photo) of a region and its margin.
#[simd]
fn read_colour<S: Simd>(
    simd: S,
    photo: ImageView,
    (left, top): (usize, usize),
    (width, height): (usize, usize),
    planes: &mut [Plane],
) {
    let reflect = |position: usize, length| {
        reflect_index(position as isize - (RADIUS + HALO) as isize, length)
    };
    let columns: Vec<usize> = (left..left + width)
        .map(|x| reflect(x, photo.width()))
        .collect();
    for y in 0..height {
        let pixels = photo.row(reflect(top + y, photo.height()));
        match planes {
            [l, u, v] => {
                let pixels = pixels.as_chunks::<3>().0;
                let (l, u, v) = (l.row_mut(y), u.row_mut(y), v.row_mut(y));
                for (((&x, r), g), b) in columns.iter().zip(&mut *l).zip(&mut *u).zip(&mut *v) {
                    [*r, *g, *b] = pixels[x].map(f32::from);
                }
                pixelwise::convert_rgb_to_luv(simd, &mut l[..width], u, v);
            }
            _ => {
                let l = &mut planes[0].row_mut(y)[..width];
                for (&x, grey) in columns.iter().zip(&mut *l) {
                    *grey = f32::from(pixels[x]);
                }
                pixelwise::convert_grey_to_lightness(simd, l);
            }
        }
    }
}

/// Writes each channel's 9×9 means to the corresponding mean plane. They are unspecified within 4
/// pixels of the sides, which no feature reads.
#[simd]
fn compute_box_means<S: Simd>(_: S, bytes: &mut [u8], stride: usize) {
    let (row_length, length) = (PLANE_COUNT * stride, CHANNEL_COUNT * stride);
    let (mut column_sums, mut triple_sums) = (vec![0u16; length], vec![0u16; length - 2]);
    for y in 0..bytes.len() / row_length {
        for (sum, &byte) in column_sums.iter_mut().zip(&bytes[y * row_length..]) {
            *sum += u16::from(byte);
        }
        let Some(top) = y.checked_sub(8) else {
            continue;
        };
        for (((sum, a), b), c) in triple_sums
            .iter_mut()
            .zip(&column_sums)
            .zip(&column_sums[1..])
            .zip(&column_sums[2..])
        {
            *sum = a + b + c;
        }
        let means = &mut bytes[(top + 4) * row_length + length + 4..][..length - 8];
        for (((mean, a), b), c) in means
            .iter_mut()
            .zip(&triple_sums)
            .zip(&triple_sums[3..])
            .zip(&triple_sums[6..])
        {
            *mean = ((a + b + c + 40) / 81) as u8;
        }
        for (sum, &byte) in column_sums.iter_mut().zip(&bytes[top * row_length..]) {
            *sum -= u16::from(byte);
        }
    }
}
