//! Joint bilateral upsampling of labels (after Kopf et al. 2007), by factors of two, so that region
//! boundaries follow the photo's edges.
//!
//! A pixel takes the label with the largest weight among the 3×3 coarser pixels around it:
//!
//! ```text
//! weight = margin · exp(−distance² / 2σ²) / (1 + ‖colour difference‖² / c²)²
//! ```
//!
//! Its margin is that label's lead, as a fraction of the sum of the weights without their margins.
//! For two classes this equals upsampling the probabilities. Where all nine labels agree, the pixel
//! is copied, so nearly all the work is along boundaries.

use fearless_simd::{dispatch, f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_image::{Image, ImageView};
use veduta_kernels::math::{exp2, load_vector};
use veduta_kernels::{LANES, Result, isa, require};

/// σ, in coarser pixels.
const SPATIAL_SIGMA: f32 = 0.8;
/// c, in grey levels over three channels.
const COLOUR_SCALE: f32 = 32.0;
/// A guide level is skipped unless its resolution is at least this multiple of the grid's.
const MIN_RESOLUTION_RATIO: f32 = 1.4;

/// A row-major grid of labels with confidence margins. A cell whose margin is zero is ignored.
#[derive(Clone, Debug)]
pub struct LabelGrid {
    /// The most probable class of each cell.
    pub labels: Vec<u8>,
    /// Its lead in probability over the second class, scaled so that 255 is 1.
    pub margins: Vec<u8>,
    /// Rows and columns.
    pub shape: [usize; 2],
}

impl LabelGrid {
    /// From each cell's probabilities, for up to 256 classes. All zeros give a margin of zero.
    pub fn from_probabilities<'a>(
        cells: impl Iterator<Item = &'a [f32]>,
        shape: [usize; 2],
    ) -> Self {
        let (labels, margins) = cells
            .map(|cell| select_label((0..=u8::MAX).zip(cell.iter().copied()), 1.0))
            .unzip();
        Self {
            labels,
            margins,
            shape,
        }
    }
}

/// Returns the label with the largest weight, and its margin. The weights sum to at most `total`.
#[inline(always)]
fn select_label(weights: impl Iterator<Item = (u8, f32)>, total: f32) -> (u8, u8) {
    let (mut best_label, mut best_weight, mut second_weight) = (0, 0.0, 0.0f32);
    for (label, weight) in weights {
        second_weight = second_weight.max(weight.min(best_weight));
        (best_label, best_weight) = if weight > best_weight {
            (label, weight)
        } else {
            (best_label, best_weight)
        };
    }
    (
        best_label,
        ((255.0 * (best_weight - second_weight) / total) as u8).max(u8::from(best_weight > 0.0)),
    )
}

/// Returns a label for each pixel of `photo`, which has the same extent as `grid`.
pub fn upsample_labels(grid: &LabelGrid, photo: ImageView) -> Result<Vec<u8>> {
    let [rows, columns] = grid.shape;
    require!(
        rows * columns > 0 && [grid.labels.len(), grid.margins.len()] == [rows * columns; 2],
        "the labels and margins do not match a non-empty grid of {rows}×{columns} cells"
    );
    let mut guides: Vec<Image> = vec![];
    let coarsest_guide = loop {
        let last = guides.last().map_or(photo, Image::view);
        let can_halve = |side: usize, cell_count: usize| {
            side as f32 >= 2.0 * MIN_RESOLUTION_RATIO * cell_count as f32
        };
        if !(can_halve(last.width(), columns) && can_halve(last.height(), rows)) {
            break last.resize(columns, rows);
        }
        guides.push(last.halve());
    };
    let (mut grid, mut coarse) = (grid.clone(), coarsest_guide.view());
    for fine in guides.iter().rev().map(Image::view) {
        grid = dispatch!(isa::get_level(), simd => upsample_level(simd, &grid, coarse, fine, true));
        coarse = fine;
    }
    Ok(
        dispatch!(isa::get_level(), simd => upsample_level(simd, &grid, coarse, photo, false))
            .labels,
    )
}

/// Returns, along one axis, the parent of each fine pixel and the first child of each coarse one.
fn map_parents_and_children(coarse_length: usize, fine_length: usize) -> (Vec<usize>, Vec<usize>) {
    let parents: Vec<_> = (0..fine_length)
        .map(|index| (2 * index + 1) * coarse_length / (2 * fine_length))
        .collect();
    let find_first_child = |coarse_index| parents.partition_point(|&parent| parent < coarse_index);
    let first_children = (0..=coarse_length).map(find_first_child).collect();
    (parents, first_children)
}

#[inline(always)]
fn read_rgb(image: ImageView, x: usize, y: usize) -> [f32; 3] {
    let (pixel, channel_step) = (&image.row(y)[x * image.channels()..], image.channels() / 3);
    [
        pixel[0].into(),
        pixel[channel_step].into(),
        pixel[2 * channel_step].into(),
    ]
}

#[simd]
fn upsample_level<S: Simd>(
    simd: S,
    grid: &LabelGrid,
    coarse: ImageView,
    fine: ImageView,
    with_margins: bool,
) -> LabelGrid {
    let ([rows, columns], width, height) = (grid.shape, fine.width(), fine.height());
    let ((parent_rows, tops), (parent_columns, lefts)) = (
        map_parents_and_children(rows, height),
        map_parents_and_children(columns, width),
    );
    let upsample_nearest = |values: &[u8]| {
        let mut output = Vec::with_capacity(width * height);
        for (y, &row) in parent_rows.iter().enumerate() {
            let source = &values[row * columns..][..columns];
            match y > tops[row] {
                true => output.extend_from_within(output.len() - width..),
                false => output.extend(parent_columns.iter().map(|&column| source[column])),
            }
        }
        output
    };
    let mut labels = upsample_nearest(&grid.labels);
    let mut margins = if with_margins {
        upsample_nearest(&grid.margins)
    } else {
        vec![]
    };
    let (x_scale, y_scale) = (columns as f32 / width as f32, rows as f32 / height as f32);
    let falloff = -std::f32::consts::LOG2_E / (2.0 * SPATIAL_SIGMA * SPATIAL_SIGMA);

    let mut boundary_flags = vec![0; columns];
    for row in 0..rows {
        let neighbour_rows = row.saturating_sub(1)..rows.min(row + 2);
        let row_labels = &grid.labels[row * columns..][..columns];
        boundary_flags.fill(0);
        for neighbour_labels in grid.labels
            [neighbour_rows.start * columns..neighbour_rows.end * columns]
            .chunks_exact(columns)
        {
            mark_differences(&mut boundary_flags, row_labels, neighbour_labels);
            mark_differences(&mut boundary_flags, row_labels, &neighbour_labels[1..]);
            mark_differences(&mut boundary_flags[1..], &row_labels[1..], neighbour_labels);
        }
        for column in (0..columns).filter(|&column| boundary_flags[column] != 0) {
            // One neighbour per lane: red, green, blue, x, y, label, margin, and 255 if in use.
            let (mut neighbours, mut lane) = ([[0.0; LANES]; 8], 0);
            let (mut candidates, mut candidate_count) = ([0; 9], 0);
            for y in neighbour_rows.clone() {
                for x in column.saturating_sub(1)..columns.min(column + 2) {
                    let ([red, green, blue], index) = (read_rgb(coarse, x, y), y * columns + x);
                    let (label, margin) = (grid.labels[index], f32::from(grid.margins[index]));
                    let values = [
                        red,
                        green,
                        blue,
                        x as f32,
                        y as f32,
                        label.into(),
                        margin,
                        255.0,
                    ];
                    for field in 0..8 {
                        neighbours[field][lane] = values[field];
                    }
                    lane += 1;
                    candidates[candidate_count] = label;
                    // `contains` would call memchr, which is slow for so few items.
                    let duplicates = candidates[..candidate_count]
                        .iter()
                        .filter(|&&candidate| candidate == label);
                    candidate_count += usize::from(duplicates.count() == 0);
                }
            }
            let load_field = |field: usize| load_vector(simd, &neighbours[field]);
            for y in tops[row]..tops[row + 1] {
                let dy = load_field(4) - ((y as f32 + 0.5) * y_scale - 0.5);
                for x in lefts[column]..lefts[column + 1] {
                    let dx = load_field(3) - ((x as f32 + 0.5) * x_scale - 0.5);
                    let [red, green, blue] = read_rgb(fine, x, y);
                    let [red, green, blue] = [
                        load_field(0) - red,
                        load_field(1) - green,
                        load_field(2) - blue,
                    ];
                    let colour_penalty = red
                        .mul_add(red, green.mul_add(green, blue * blue))
                        .mul_add(COLOUR_SCALE.powi(-2), 1.0);
                    let weights =
                        exp2(dx.mul_add(dx, dy * dy) * falloff) / (colour_penalty * colour_penalty);
                    let (margin_weights, mut label_weights) =
                        (weights * load_field(6), [(0, 0.0); 9]);
                    for candidate in 0..candidate_count {
                        let matching = load_field(5)
                            .simd_eq(f32::from(candidates[candidate]))
                            .select(margin_weights, f32x16::splat(simd, 0.0));
                        label_weights[candidate] = (candidates[candidate], matching.reduce_sum());
                    }
                    let (label, margin) = select_label(
                        label_weights[..candidate_count].iter().copied(),
                        (weights * load_field(7)).reduce_sum(),
                    );
                    labels[y * width + x] = label;
                    if with_margins {
                        margins[y * width + x] = margin;
                    }
                }
            }
        }
    }
    LabelGrid {
        labels,
        margins,
        shape: [height, width],
    }
}

#[inline(always)]
fn mark_differences(boundary_flags: &mut [u8], labels: &[u8], neighbours: &[u8]) {
    for ((flag, label), neighbour) in boundary_flags.iter_mut().zip(labels).zip(neighbours) {
        *flag |= label ^ neighbour;
    }
}
