//! Training examples, and data augmentation.
//!
//! An augmented view is a random crop with jittered scale, brightness, gamma and tint, mirrored
//! half of the time. Some views are greyscale or blurred, to resemble old and low-resolution
//! photos.

use rand::RngExt;
use rand_pcg::Pcg64;
use veduta_image::{Image, ImageView};
use veduta_kernels::{Result, require};

use crate::NetworkInput;

/// The mask value of an unlabelled pixel.
pub const UNKNOWN_LABEL: u8 = 255;
/// The minimum fraction of each side that a crop keeps.
const MIN_CROP_FRACTION: f32 = 0.55;
/// This and the next three are natural logarithms of the maximum factors.
const MAX_LOG_ZOOM: f32 = 0.25;
const MAX_LOG_BRIGHTNESS: f32 = 0.2;
const MAX_LOG_TINT: f32 = 0.04;
const MAX_LOG_GAMMA: f32 = 0.2;
const GREY_PROBABILITY: f32 = 0.06;
const BLUR_PROBABILITY: f32 = 0.15;
const MAX_BLUR_FACTOR: f32 = 2.2;
/// The smallest area that a pyramid accepts.
const MIN_AREA: usize = 4096;

/// A photo and its mask, downscaled to the largest size that augmentation uses.
pub struct TrainingExample {
    photo: Image,
    mask: Vec<u8>,
}

/// The input of an augmented view, and each cell's class distribution over its labelled pixels.
pub(crate) struct AugmentedView {
    pub inputs: NetworkInput,
    pub targets: Vec<f32>,
}

impl TrainingExample {
    /// `mask` has one channel and the extent of `photo`, which may have a lower resolution.
    pub fn new(photo: ImageView, mask: ImageView, area: usize) -> Result<Self> {
        require!(mask.channels() == 1, "mask must have one channel");
        let scale =
            (MAX_LOG_ZOOM.exp() * area as f32 / (photo.width() * photo.height()) as f32).sqrt();
        let scale_side = |source_length: usize| {
            ((source_length as f32 * scale.min(1.0)).round() as usize).max(1)
        };
        let (width, height) = (scale_side(photo.width()), scale_side(photo.height()));
        let compute_span = |index: usize, target_length: usize, source_length: usize| {
            let start = index * source_length / target_length;
            start..((index + 1) * source_length / target_length).max(start + 1)
        };
        // Takes the middle pixel, or else any labelled one, so that thin scribbles are preserved.
        let sample_label = |index: usize| {
            let rows = compute_span(index / width, height, mask.height());
            let columns = compute_span(index % width, width, mask.width());
            let middle =
                mask.row(rows.start.midpoint(rows.end))[columns.start.midpoint(columns.end)];
            let labels = rows.flat_map(|y| &mask.row(y)[columns.clone()]);
            std::iter::once(&middle)
                .chain(labels)
                .copied()
                .find(|&label| label != UNKNOWN_LABEL)
        };
        Ok(Self {
            photo: photo.resize(width, height),
            mask: (0..width * height)
                .map(|index| sample_label(index).unwrap_or(UNKNOWN_LABEL))
                .collect(),
        })
    }

    /// The downscaled photo.
    pub fn photo(&self) -> ImageView<'_> {
        self.photo.view()
    }

    /// The label of each pixel of [`Self::photo`].
    pub fn mask(&self) -> &[u8] {
        &self.mask
    }

    /// Draws an augmented view. `targets` has rows of `stride` values, which must exceed every
    /// label.
    pub(crate) fn sample_view(
        &self,
        area: usize,
        stride: usize,
        rng: &mut Pcg64,
    ) -> Result<AugmentedView> {
        let (photo, channels) = (self.photo(), self.photo().channels());
        let mut sample_crop = |length: usize| {
            let crop_length =
                (length as f32 * rng.random_range(MIN_CROP_FRACTION..1.2)).ceil() as usize;
            let start = rng.random_range(0..=length.saturating_sub(crop_length));
            start..length.min(start + crop_length)
        };
        let (rows, columns) = (sample_crop(photo.height()), sample_crop(photo.width()));
        let (width, height, is_mirrored) = (columns.len(), rows.len(), rng.random());
        let mut sample_factor = |max_log: f32| rng.random_range(-max_log..max_log).exp();
        let (brightness, gamma, zoom) = (
            sample_factor(MAX_LOG_BRIGHTNESS),
            sample_factor(MAX_LOG_GAMMA),
            sample_factor(MAX_LOG_ZOOM),
        );
        let gamma_curve: [f32; 256] =
            std::array::from_fn(|level| (level as f32 / 255.0).powf(gamma));
        let tone_curves = [(); 3].map(|()| {
            let white = 255.0 * brightness * sample_factor(MAX_LOG_TINT);
            gamma_curve.map(|intensity| (intensity * white + 0.5) as u8)
        });

        let mut pixels = Vec::with_capacity(width * height * channels);
        for y in rows.clone() {
            let row = &photo.row(y)[columns.start * channels..columns.end * channels];
            match channels {
                1 => append_augmented_row::<1>(&mut pixels, row, &tone_curves, is_mirrored),
                _ => append_augmented_row::<3>(&mut pixels, row, &tone_curves, is_mirrored),
            }
        }
        let crop = ImageView::new(&pixels, width, height, channels)?;
        let area_fraction = (width * height) as f32 / self.mask.len() as f32;
        let view_area = (area as f32 * area_fraction * zoom * zoom) as usize;
        let degraded = match rng.random::<f32>() {
            draw if draw < GREY_PROBABILITY => Some(crop.to_luma()),
            draw if draw < GREY_PROBABILITY + BLUR_PROBABILITY => {
                let blur = rng.random_range(1.2..MAX_BLUR_FACTOR);
                Some(crop.resize(
                    (width as f32 / blur) as usize,
                    (height as f32 / blur) as usize,
                ))
            }
            _ => None,
        };
        let inputs = NetworkInput::new(
            degraded.as_ref().map_or(crop, Image::view),
            view_area.max(MIN_AREA),
        )?;

        let [cell_rows, cell_columns] = inputs.shape;
        let mut targets = vec![0.0; cell_rows * cell_columns * stride];
        let compute_span = |cell: usize, cell_count: usize, length: usize| {
            cell * length / cell_count
                ..((cell + 1) * length / cell_count).max(cell * length / cell_count + 1)
        };
        for (cell, counts) in targets.chunks_exact_mut(stride).enumerate() {
            let column = cell % cell_columns;
            let x_range = compute_span(
                if is_mirrored {
                    cell_columns - 1 - column
                } else {
                    column
                },
                cell_columns,
                width,
            );
            let mut labelled_count = 0;
            for y in compute_span(cell / cell_columns, cell_rows, height) {
                let row = &self.mask[(rows.start + y) * photo.width() + columns.start..];
                for run in row[x_range.clone()]
                    .chunk_by(PartialEq::eq)
                    .filter(|run| run[0] != UNKNOWN_LABEL)
                {
                    counts[usize::from(run[0])] += run.len() as f32;
                    labelled_count += run.len();
                }
            }
            counts
                .iter_mut()
                .for_each(|count| *count /= labelled_count.max(1) as f32);
        }
        Ok(AugmentedView { inputs, targets })
    }
}

fn append_augmented_row<const CHANNELS: usize>(
    output: &mut Vec<u8>,
    row: &[u8],
    tone_curves: &[[u8; 256]; 3],
    is_mirrored: bool,
) {
    let start = output.len();
    output.extend_from_slice(row);
    let pixels = output[start..].as_chunks_mut::<CHANNELS>().0;
    for pixel in pixels.iter_mut() {
        *pixel = std::array::from_fn(|channel| tone_curves[channel][usize::from(pixel[channel])]);
    }
    if is_mirrored {
        pixels.reverse();
    }
}
