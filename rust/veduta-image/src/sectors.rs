//! Histograms of colour and of gradients over a grid of sectors. Each sums to one.
//!
//! Sector i of n along a side of length L covers pixels ⌊iL/n⌋ up to ⌊(i+1)L/n⌋, and at least one.
//!
//! Colour is hexcone HSV with hue 0 at red (and for grey): with M and m the maximum and minimum of
//! R, G and B, the bins are ⌊n·hue/360°⌋, min(⌊n(M − m)/M⌋, n − 1) and ⌊nM/256⌋.
//! A joint histogram is indexed by hue, then saturation, then value. A concatenated one is the
//! three marginal histograms, each summing to a third.
//!
//! Gradient bin 0 is for flat pixels. Bin 1 + 5s + k has magnitude level s of four, and lies
//! nearest to 22.5k° from the x axis on either side, so that the histogram is mirror-invariant.

use std::ops::Range;

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::{Result, isa, pad_length, require};

use crate::planes::{Neighbourhoods, RowWindow};
use crate::{CellGrid, ImageView, Pyramid};

/// The number of bins in a gradient histogram.
pub const GRADIENT_BINS: usize = 21;
/// The lower bound of each magnitude level, in undivided central differences of 8-bit luma.
const MAGNITUDE_THRESHOLDS: [f32; 4] = [3.0, 9.0, 24.0, 60.0];
/// Tangents of 11.25°, 33.75°, 56.25° and 78.75°.
const BIN_BOUNDARY_TANGENTS: [f32; 4] = [0.198_912_37, 0.668_178_6, 1.496_605_8, 5.027_339_5];
const MAX_COUNTER_COUNT: usize = 1 << 28;
/// Adjacent pixels often have the same bin. Rotating among several counters per bin avoids a
/// dependency between increments. Summing them is worthwhile only with many pixels per bin.
const COUNTERS_PER_BIN: usize = 4;
const MIN_PIXELS_PER_BIN_FOR_MULTIPLE_COUNTERS: usize = 8;

/// The numbers of hue, saturation and value bins.
#[derive(Clone, Copy)]
pub struct HsvBins([usize; 3]);

impl HsvBins {
    /// Each of `bins` must be 1 to 256, and their product at most 65,536.
    pub fn new(bins: [usize; 3]) -> Result<Self> {
        require!(
            bins.iter().all(|count| (1..=256).contains(count))
                && bins.iter().product::<usize>() <= 1 << 16,
            "bins is {bins:?}; use 1 to 256 each, with a product of at most 65,536"
        );
        Ok(Self(bins))
    }
}

/// Returns HSV histograms, `joint` or concatenated, on a `grid` of `[rows, columns]` sectors.
pub fn compute_hsv_histograms(
    image: ImageView,
    grid: [usize; 2],
    bins: HsvBins,
    joint: bool,
) -> Result<CellGrid> {
    let [hue_count, saturation_count, value_count] = bins.0;
    if joint {
        return compute_histograms(
            image,
            grid,
            bins,
            hue_count * saturation_count * value_count,
            copy_counts,
        );
    }
    let mut saturation_value_counts = vec![0; saturation_count * value_count];
    compute_histograms(
        image,
        grid,
        bins,
        hue_count + saturation_count + value_count,
        |counts, output| {
            saturation_value_counts.fill(0);
            for (hue, counts) in counts
                .chunks_exact(saturation_value_counts.len())
                .enumerate()
            {
                saturation_value_counts
                    .iter_mut()
                    .zip(counts)
                    .for_each(|(total, count)| *total += count);
                output[hue] = counts.iter().sum::<u32>() as f32 / 3.0;
            }
            for (saturation, counts) in saturation_value_counts
                .chunks_exact(value_count)
                .enumerate()
            {
                output[hue_count + saturation] = counts.iter().sum::<u32>() as f32 / 3.0;
                for (total, &count) in output[hue_count + saturation_count..]
                    .iter_mut()
                    .zip(counts)
                {
                    *total += count as f32 / 3.0;
                }
            }
        },
    )
}

/// Returns histograms of the luma's gradients on a `grid` of `[rows, columns]` sectors.
pub fn compute_gradient_histograms(image: ImageView, grid: [usize; 2]) -> Result<CellGrid> {
    compute_histograms(
        image.to_luma().view(),
        grid,
        GradientBins,
        GRADIENT_BINS,
        copy_counts,
    )
}

/// Returns each sector's concatenated HSV histogram times `colour_weight`, followed by its gradient
/// histogram at each of the pyramid's `levels`.
pub fn compute_colour_texture_histograms(
    pyramid: &Pyramid,
    grid: [usize; 2],
    bins: HsvBins,
    colour_weight: f32,
    levels: &[usize],
) -> Result<CellGrid> {
    let mut weighted_grids = vec![(
        compute_hsv_histograms(pyramid.base(), grid, bins, false)?,
        colour_weight,
    )];
    for &level in levels {
        weighted_grids.push((
            compute_gradient_histograms(pyramid.level(level)?, grid)?,
            1.0,
        ));
    }
    let channels = weighted_grids
        .iter()
        .map(|(histograms, _)| histograms.shape()[2])
        .sum();
    let mut values = Vec::with_capacity(grid[0] * grid[1] * channels);
    for sector in 0..grid[0] * grid[1] {
        for (histograms, weight) in &weighted_grids {
            let length = histograms.shape()[2];
            values.extend(
                histograms.values()[sector * length..][..length]
                    .iter()
                    .map(|value| value * weight),
            );
        }
    }
    Ok(CellGrid::with_zero_origin(
        values,
        [grid[0], grid[1], channels],
        [1.0 / grid[1] as f32, 1.0 / grid[0] as f32],
    ))
}

/// Returns each pixel's joint HSV bin, for back-projection.
pub fn compute_hsv_bin_map(image: ImageView, bins: HsvBins) -> Vec<u16> {
    let (mut window, mut line) = (RowWindow::new(image), vec![0; pad_length(image.width())]);
    let mut map = Vec::with_capacity(image.width() * image.height());
    for y in 0..image.height() {
        dispatch!(isa::get_level(), simd =>
            compute_row_bins(simd, bins, &mut window, y, &mut line));
        map.extend(line[..image.width()].iter().map(|&bin| bin as u16));
    }
    map
}

fn copy_counts(counts: &[u32], output: &mut [f32]) {
    output
        .iter_mut()
        .zip(counts)
        .for_each(|(value, &count)| *value = count as f32);
}

trait Binning<const PLANES: usize>: Copy {
    fn bin_count(self) -> usize;
    /// Returns the integer-valued bins of the vector of pixels that starts at `x`.
    fn compute_bins<S: Simd>(self, simd: S, pixels: Neighbourhoods<PLANES>, x: usize) -> S::f32s;
}

impl Binning<3> for HsvBins {
    fn bin_count(self) -> usize {
        self.0.iter().product()
    }

    #[inline(always)]
    fn compute_bins<S: Simd>(self, simd: S, pixels: Neighbourhoods<3>, x: usize) -> S::f32s {
        let [hue_count, saturation_count, value_count] =
            [self.0[0] as f32, self.0[1] as f32, self.0[2] as f32];
        let (red, green, blue) = (
            pixels.load_shifted(simd, 0, x, 0, 0),
            pixels.load_shifted(simd, 1, x, 0, 0),
            pixels.load_shifted(simd, 2, x, 0, 0),
        );
        let max_channel = red.max(green).max(blue);
        let chroma = max_channel - red.min(green).min(blue);
        let full_angle = chroma.max(1.0) * 6.0;
        let green_or_blue_angle = max_channel.simd_eq(green).select(
            chroma.mul_add(2.0, blue - red),
            chroma.mul_add(4.0, red - green),
        );
        let angle = max_channel
            .simd_eq(red)
            .select(green - blue, green_or_blue_angle);
        let angle = angle.simd_lt(0.0).select(angle + full_angle, angle);
        // Both quotients are of small integers, so their floors are exact.
        let hue = (angle * hue_count / full_angle).floor();
        let saturation = (chroma * saturation_count / max_channel.max(1.0))
            .floor()
            .min(saturation_count - 1.0);
        hue.mul_add(saturation_count, saturation)
            .mul_add(value_count, (max_channel * (value_count / 256.0)).floor())
    }
}

#[derive(Clone, Copy)]
struct GradientBins;

impl Binning<1> for GradientBins {
    fn bin_count(self) -> usize {
        GRADIENT_BINS
    }

    #[inline(always)]
    fn compute_bins<S: Simd>(self, simd: S, pixels: Neighbourhoods<1>, x: usize) -> S::f32s {
        let (gx, gy) = pixels.compute_gradient(simd, 0, x);
        let (squared_magnitude, zero) = (gx.mul_add(gx, gy * gy), S::f32s::splat(simd, 0.0));
        let mut bin = zero;
        for tangent in BIN_BOUNDARY_TANGENTS {
            bin = gy.abs().simd_gt(gx.abs() * tangent).select(bin + 1.0, bin);
        }
        for threshold in &MAGNITUDE_THRESHOLDS[1..] {
            bin = squared_magnitude
                .simd_ge(threshold * threshold)
                .select(bin + 5.0, bin);
        }
        squared_magnitude
            .simd_ge(MAGNITUDE_THRESHOLDS[0] * MAGNITUDE_THRESHOLDS[0])
            .select(bin + 1.0, zero)
    }
}

#[simd]
fn compute_row_bins<S: Simd, const PLANES: usize>(
    simd: S,
    binning: impl Binning<PLANES>,
    window: &mut RowWindow<PLANES>,
    y: usize,
    line: &mut [i32],
) {
    window.move_to_row(y);
    let pixels = window.neighbourhoods();
    for (index, vector) in line.chunks_exact_mut(S::f32s::LEN).enumerate() {
        binning
            .compute_bins(simd, pixels, index * S::f32s::LEN)
            .to_int::<S::i32s>()
            .store_slice(vector);
    }
}

fn compute_sector_range(index: usize, sector_count: usize, length: usize) -> Range<usize> {
    let start = index * length / sector_count;
    start..((index + 1) * length / sector_count).max(start + 1)
}

fn compute_histograms<const PLANES: usize>(
    image: ImageView,
    [rows, columns]: [usize; 2],
    binning: impl Binning<PLANES>,
    channels: usize,
    reduce_counts: impl FnMut(&[u32], &mut [f32]),
) -> Result<CellGrid> {
    let bin_count = binning.bin_count();
    require!(
        (1..=MAX_COUNTER_COUNT).contains(
            &rows
                .saturating_mul(columns)
                .saturating_mul(bin_count.max(channels))
        ),
        "a grid of {rows}×{columns} sectors is empty, or too fine for {bin_count} bins"
    );
    let (grid, pixel_count) = ([rows, columns], image.width() * image.height());
    let values =
        if pixel_count >= MIN_PIXELS_PER_BIN_FOR_MULTIPLE_COUNTERS * rows * columns * bin_count {
            accumulate_histograms::<PLANES, COUNTERS_PER_BIN>(
                image,
                grid,
                binning,
                channels,
                reduce_counts,
            )
        } else {
            accumulate_histograms::<PLANES, 1>(image, grid, binning, channels, reduce_counts)
        };
    Ok(CellGrid::with_zero_origin(
        values,
        [rows, columns, channels],
        [1.0 / columns as f32, 1.0 / rows as f32],
    ))
}

fn accumulate_histograms<const PLANES: usize, const COUNTERS: usize>(
    image: ImageView,
    [rows, columns]: [usize; 2],
    binning: impl Binning<PLANES>,
    channels: usize,
    mut reduce_counts: impl FnMut(&[u32], &mut [f32]),
) -> Vec<f32> {
    let bin_count = binning.bin_count();
    let x_ranges: Vec<_> = (0..columns)
        .map(|column| compute_sector_range(column, columns, image.width()))
        .collect();
    let (mut window, mut line) = (RowWindow::new(image), vec![0; pad_length(image.width())]);
    let (mut counts, mut totals) = (
        vec![[0u32; COUNTERS]; columns * bin_count],
        vec![0; bin_count],
    );
    let mut values = vec![0.0; rows * columns * channels];
    for (row, values) in values.chunks_exact_mut(columns * channels).enumerate() {
        let y_range = compute_sector_range(row, rows, image.height());
        for y in y_range.clone() {
            dispatch!(isa::get_level(), simd =>
                compute_row_bins(simd, binning, &mut window, y, &mut line));
            for (counts, x_range) in counts.chunks_exact_mut(bin_count).zip(&x_ranges) {
                count_bins(&line[x_range.clone()], counts);
            }
        }
        let sectors = counts.chunks_exact(bin_count).zip(&x_ranges);
        for ((counts, x_range), output) in sectors.zip(values.chunks_exact_mut(channels)) {
            if COUNTERS == 1 {
                reduce_counts(counts.as_flattened(), output);
            } else {
                for (total, counters) in totals.iter_mut().zip(counts) {
                    *total = counters.iter().sum();
                }
                reduce_counts(&totals, output);
            }
            let inverse_area = 1.0 / (y_range.len() * x_range.len()) as f32;
            output.iter_mut().for_each(|value| *value *= inverse_area);
        }
        counts.as_flattened_mut().fill(0);
    }
    values
}

/// Interleaves the four quarters of `line`, whose bins collide less often than adjacent pixels'.
#[inline]
fn count_bins<const COUNTERS: usize>(line: &[i32], counts: &mut [[u32; COUNTERS]]) {
    let quarter_length = line.len() / 4;
    let quarters: [&[i32]; 4] =
        std::array::from_fn(|quarter| &line[quarter * quarter_length..][..quarter_length]);
    for index in 0..quarter_length {
        for (counter, quarter) in quarters.iter().enumerate() {
            counts[quarter[index] as u32 as usize][counter % COUNTERS] += 1;
        }
    }
    for &bin in &line[4 * quarter_length..] {
        counts[bin as usize][0] += 1;
    }
}
