//! Segmentation of a large image, such as an aerial mosaic, by a sliding-window scene classifier.
//!
//! The image is divided into blocks of about a quarter of a tile per side, and each block into 2×2
//! cells. A [`MosaicSegmenter`] makes three passes:
//!
//! 1. [`classify_chunk`](MosaicSegmenter::classify_chunk) scores every window of 4×4 blocks, and
//!    every window of 2×2 blocks, which is mirrored to a full tile to preserve its scale.
//! 2. [`unmix_scores`](MosaicSegmenter::unmix_scores) deconvolves them into a class per cell.
//! 3. [`label_chunk`](MosaicSegmenter::label_chunk) upsamples those along the image's edges.
//!
//! The first and last passes see one [`Chunk`] of pixels at a time, so memory is proportional to
//! the number of cells, not pixels. [`segment_tile`] runs all three on an image that is in memory.
//! The first two passes use the current rayon pool, whose size does not affect the result.

use std::ops::Range;
use std::sync::Arc;

use half::f16;
use rayon::prelude::*;
use veduta_image::ImageView;
use veduta_kernels::{Monitor, require};
use veduta_segmentation::{
    APPEARANCE_LENGTH, LabelGrid, ScoredWindow, UNKNOWN_LABEL, compute_appearance_features,
    unmix_scores, upsample_labels,
};

use crate::{Answer, Doubt, Networks, Photo, Result, SceneModel};

const BLOCKS_PER_TILE: usize = 4;
const CELLS_PER_BLOCK: usize = 2;
/// Each kind of window: its side in blocks, and its weight in unmixing.
const WINDOW_KINDS: [(usize, f64); 2] = [(BLOCKS_PER_TILE, 1.0), (2, 0.3)];
const MIN_TILE_SIZE: usize = 16;
/// Bounds memory: blocks × classes, where fewer than 10 classes count as 10.
const MAX_SCORE_COUNT: usize = 50_000_000;
/// Smaller tiles are enlarged to compute appearance features, so their chunks take no less memory.
const MIN_EFFECTIVE_TILE_SIZE: usize = 128;
/// In blocks: the context that unmixing reads on each side of a chunk.
const UNMIXING_HALO: usize = 10;
/// In blocks: the context that upsampling reads on each side of a chunk.
const UPSAMPLING_HALO: usize = 2;
/// Windows per call of [`SceneModel::classify_batch`].
const BATCH_SIZE: usize = 8;
const MIN_PROBABILITY: f64 = 1e-12;
/// A window's weight and a cell's valid fraction are at least this, unless they are zero.
const MIN_WEIGHT: f64 = 1e-3;

/// A range of rows and a range of columns.
pub type Extent = [Range<usize>; 2];

/// The parameters of a [`MosaicSegmenter`].
#[derive(Clone, Copy, Debug)]
pub struct TilingSettings {
    /// The side, in pixels, of the area that one of the model's training photos covers.
    pub tile_size: usize,
    /// The distance between windows, in blocks: 1, or 2 for a quarter of the windows.
    pub stride: usize,
    /// The approximate number of pixels in a chunk, including its halo.
    pub chunk_area: usize,
    /// The side, in blocks, of the area that is unmixed as one problem.
    pub unmixing_size: usize,
}

/// Pixels, and optionally a row-major mask that is false where they have no data.
#[derive(Clone, Copy)]
pub struct MaskedImage<'a> {
    /// Upright sRGB or grey pixels.
    pub image: ImageView<'a>,
    /// `None` if every pixel is valid.
    pub valid_mask: Option<&'a [bool]>,
}

/// The part of a mosaic that one step of a pass processes.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The pixels that this chunk's results cover. The chunks of a pass partition the mosaic.
    pub core_pixels: Extent,
    /// The pixels to read: the core and its halo.
    pub padded_pixels: Extent,
    core_blocks: Extent,
    padded_blocks: Extent,
}

/// The output of [`segment_tile`].
pub struct TileSegmentation {
    /// Each pixel's class index in row-major order, or 255 where it has no data.
    pub labels: Vec<u8>,
    /// See [`MosaicSegmenter::is_ood`].
    pub is_ood: bool,
}

/// The state of one mosaic between passes. Half precision halves its memory.
pub struct MosaicSegmenter {
    settings: TilingSettings,
    class_count: usize,
    /// Rows and columns of blocks.
    block_shape: [usize; 2],
    /// For each axis, the first pixel of each block, and then the mosaic's length.
    block_edges: [Vec<usize>; 2],
    /// Indexed by window kind, then by first block. Zero for a window that was not classified.
    window_weights: [Vec<f16>; 2],
    /// Centred log probabilities, indexed by window kind, first block and class.
    window_scores: [Vec<f16>; 2],
    cell_appearance: Vec<[f16; APPEARANCE_LENGTH]>,
    cell_valid_fractions: Vec<f16>,
    cell_labels: Option<LabelGrid>,
    full_window_count: usize,
    ood_window_count: usize,
}

/// The index of a window's kind in [`WINDOW_KINDS`], and the row and column of its first block.
#[derive(Clone, Copy)]
struct WindowPosition {
    kind: usize,
    block: [usize; 2],
}

struct ClassifiedWindow {
    position: WindowPosition,
    weight: f16,
    scores: Vec<f16>,
    is_ood: bool,
}

/// Segments an image that fits in memory. `networks` is needed if `model` has a backbone.
pub fn segment_tile(
    model: &SceneModel,
    networks: Option<&Arc<dyn Networks>>,
    pixels: MaskedImage,
    settings: TilingSettings,
) -> Result<TileSegmentation> {
    let shape = [pixels.image.height(), pixels.image.width()];
    let mut segmenter = MosaicSegmenter::new(shape, model.classes().len(), settings)?;
    let chunk = segmenter
        .plan_chunks(segmenter.block_shape, [0; 2])
        .remove(0);
    segmenter.classify_chunk(model, networks, &chunk, pixels, &Monitor::default())?;
    segmenter.unmix_scores(&Monitor::default())?;
    Ok(TileSegmentation {
        labels: segmenter.label_chunk(&chunk, pixels)?,
        is_ood: segmenter.is_ood(),
    })
}

impl MosaicSegmenter {
    /// Allocates the state for a mosaic whose `shape` is `[height, width]` in pixels.
    pub fn new(shape: [usize; 2], class_count: usize, settings: TilingSettings) -> Result<Self> {
        let ([height, width], tile_size) = (shape, settings.tile_size);
        require!(
            tile_size >= MIN_TILE_SIZE && settings.stride > 0 && settings.unmixing_size > 0,
            "tile_size must be at least {MIN_TILE_SIZE}, and stride and unmixing_size positive"
        );
        require!(
            (1..=usize::from(UNKNOWN_LABEL)).contains(&class_count),
            "class_count is {class_count}; a map holds 1 to {UNKNOWN_LABEL} classes"
        );
        require!(
            tile_size <= height.min(width),
            "the tile of {tile_size} pixels is larger than the picture, {width}×{height}"
        );
        let block_shape = shape.map(|length| {
            (BLOCKS_PER_TILE as f64 * length as f64 / tile_size as f64).round_ties_even() as usize
        });
        let block_count = block_shape[0].saturating_mul(block_shape[1]);
        require!(
            block_count.saturating_mul(class_count.max(10)) <= MAX_SCORE_COUNT,
            "it has too many tiles of {tile_size} pixels: cut it into parts"
        );
        let cell_count = block_count * CELLS_PER_BLOCK.pow(2);
        Ok(Self {
            settings,
            class_count,
            block_shape,
            block_edges: [0, 1].map(|axis| divide_evenly(shape[axis], block_shape[axis])),
            window_weights: WINDOW_KINDS.map(|_| vec![f16::ZERO; block_count]),
            window_scores: WINDOW_KINDS.map(|_| vec![f16::ZERO; block_count * class_count]),
            cell_appearance: vec![[f16::ZERO; APPEARANCE_LENGTH]; cell_count],
            cell_valid_fractions: vec![f16::ZERO; cell_count],
            cell_labels: None,
            full_window_count: 0,
            ood_window_count: 0,
        })
    }

    /// Returns the chunks to give to [`Self::classify_chunk`], in row-major order.
    pub fn plan_classification(&self) -> Vec<Chunk> {
        let core_shape = self.choose_core_shape(BLOCKS_PER_TILE);
        self.plan_chunks(core_shape, [1, BLOCKS_PER_TILE])
    }

    /// Returns the chunks to give to [`Self::label_chunk`], in row-major order.
    pub fn plan_labelling(&self) -> Vec<Chunk> {
        let core_shape = self.choose_core_shape(2 * UPSAMPLING_HALO);
        self.plan_chunks(core_shape, [UPSAMPLING_HALO; 2])
    }

    /// Whether any pixel of the chunks classified so far has data.
    pub fn has_valid_pixels(&self) -> bool {
        self.cell_valid_fractions
            .iter()
            .any(|&fraction| fraction > f16::ZERO)
    }

    /// Whether most of the full-size windows classified so far are out of distribution.
    pub fn is_ood(&self) -> bool {
        2 * self.ood_window_count > self.full_window_count
    }

    /// Scores the windows that start in the core of `chunk`, and computes its cells' appearance.
    /// `pixels` covers [`Chunk::padded_pixels`]. `networks` is needed if `model` has a backbone.
    pub fn classify_chunk(
        &mut self,
        model: &SceneModel,
        networks: Option<&Arc<dyn Networks>>,
        chunk: &Chunk,
        pixels: MaskedImage,
        monitor: &Monitor,
    ) -> Result<()> {
        self.validate_chunk(chunk, pixels)?;
        require!(
            model.classes().len() == self.class_count,
            "the model has {} classes; expected {}",
            model.classes().len(),
            self.class_count
        );
        self.store_cell_features(chunk, pixels);
        let positions = self.list_windows(&chunk.core_blocks);
        monitor.set_total_steps(positions.len());
        let classify_batch = |positions: &[WindowPosition]| -> Result<Vec<ClassifiedWindow>> {
            let (mut windows, mut photos) = (vec![], vec![]);
            for &position in positions {
                if let Some((weight, photo)) =
                    self.prepare_window(model, chunk, pixels, position)?
                {
                    windows.push((position, weight));
                    photos.push(match networks {
                        Some(networks) => photo.with_networks(networks.clone()),
                        None => photo,
                    });
                }
            }
            let answers = model.classify_batch(&photos.iter().collect::<Vec<_>>())?;
            monitor.advance(positions.len())?;
            let pairs = windows.into_iter().zip(answers);
            Ok(pairs
                .map(|((position, weight), answer)| ClassifiedWindow::new(position, weight, answer))
                .collect())
        };
        let batches = positions.par_chunks(BATCH_SIZE).with_max_len(1);
        let batches: Vec<_> = batches.map(classify_batch).collect::<Result<_>>()?;
        for window in batches.into_iter().flatten() {
            self.store_window(window);
        }
        Ok(())
    }

    /// Computes each cell's label. Call it once every chunk has been classified.
    pub fn unmix_scores(&mut self, monitor: &Monitor) -> Result<()> {
        let chunks = self.plan_chunks([self.settings.unmixing_size; 2], [UNMIXING_HALO; 2]);
        monitor.set_total_steps(chunks.len());
        let unmix_core = |chunk: &Chunk| -> Result<LabelGrid> {
            let core = make_relative(&chunk.core_blocks, &chunk.padded_blocks);
            let padded_grid = self.unmix_blocks(&chunk.padded_blocks)?;
            monitor.advance(1)?;
            Ok(crop_grid(&padded_grid, &to_cells(&core)))
        };
        let core_grids: Vec<_> = (chunks.par_iter().with_max_len(1))
            .map(unmix_core)
            .collect::<Result<_>>()?;
        let shape = self.block_shape.map(|count| count * CELLS_PER_BLOCK);
        let mut grid = LabelGrid {
            labels: vec![0; shape[0] * shape[1]],
            margins: vec![0; shape[0] * shape[1]],
            shape,
        };
        for (chunk, core_grid) in chunks.iter().zip(core_grids) {
            let cells = to_cells(&chunk.core_blocks);
            paste_extent(&mut grid.labels, shape[1], &cells, &core_grid.labels);
            paste_extent(&mut grid.margins, shape[1], &cells, &core_grid.margins);
        }
        self.cell_labels = Some(grid);
        Ok(())
    }

    /// Returns the row-major labels of [`Chunk::core_pixels`], with 255 for invalid pixels.
    /// `pixels` covers [`Chunk::padded_pixels`].
    pub fn label_chunk(&self, chunk: &Chunk, pixels: MaskedImage) -> Result<Vec<u8>> {
        self.validate_chunk(chunk, pixels)?;
        let Some(cell_labels) = &self.cell_labels else {
            return Err(crate::Error::invalid(
                "call unmix_scores before label_chunk",
            ));
        };
        let grid = crop_grid(cell_labels, &to_cells(&chunk.padded_blocks));
        let mut labels = upsample_labels(&grid, pixels.image)?;
        for (label, &is_valid) in labels.iter_mut().zip(pixels.valid_mask.unwrap_or_default()) {
            *label = if is_valid { *label } else { UNKNOWN_LABEL };
        }
        if chunk.core_pixels == chunk.padded_pixels {
            return Ok(labels);
        }
        let core = make_relative(&chunk.core_pixels, &chunk.padded_pixels);
        Ok(crop_extent(&labels, pixels.image.width(), &core))
    }

    /// Returns the largest core, in blocks, that fits `chunk_area` with `halo` more blocks per
    /// axis. It is wide rather than square, because many files decode only in whole rows.
    fn choose_core_shape(&self, halo: usize) -> [usize; 2] {
        let tile_size = self.settings.tile_size.max(MIN_EFFECTIVE_TILE_SIZE);
        let block_count = (self
            .settings
            .chunk_area
            .saturating_mul(BLOCKS_PER_TILE.pow(2))
            / tile_size.pow(2))
        .max(1);
        let row_count = (block_count / self.block_shape[1]).max(block_count.isqrt().min(4 * halo));
        let column_count = block_count / row_count;
        let column_halo = if column_count < self.block_shape[1] {
            halo
        } else {
            0
        };
        [
            row_count.saturating_sub(halo).max(1),
            column_count.saturating_sub(column_halo).max(1),
        ]
    }

    /// Partitions the blocks into cores of `core_shape`, padded by a halo before and after.
    fn plan_chunks(&self, core_shape: [usize; 2], [before, after]: [usize; 2]) -> Vec<Chunk> {
        let [row_count, column_count] = self.block_shape;
        let mut chunks = vec![];
        for top in (0..row_count).step_by(core_shape[0]) {
            for left in (0..column_count).step_by(core_shape[1]) {
                let pad_core = |before: usize, after: usize| {
                    [
                        top.saturating_sub(before)..row_count.min(top + core_shape[0] + after),
                        left.saturating_sub(before)..column_count.min(left + core_shape[1] + after),
                    ]
                };
                let (core_blocks, padded_blocks) = (pad_core(0, 0), pad_core(before, after));
                chunks.push(Chunk {
                    core_pixels: self.to_pixels(&core_blocks),
                    padded_pixels: self.to_pixels(&padded_blocks),
                    core_blocks,
                    padded_blocks,
                });
            }
        }
        chunks
    }

    fn to_pixels(&self, blocks: &Extent) -> Extent {
        [0, 1].map(|axis| {
            let edges = &self.block_edges[axis];
            edges[blocks[axis].start]..edges[blocks[axis].end]
        })
    }

    fn validate_chunk(&self, chunk: &Chunk, pixels: MaskedImage) -> Result<()> {
        require!(
            (0..2).all(|axis| chunk.padded_blocks[axis].end <= self.block_shape[axis])
                && self.to_pixels(&chunk.padded_blocks) == chunk.padded_pixels
                && self.to_pixels(&chunk.core_blocks) == chunk.core_pixels,
            "the chunk was not planned for this mosaic"
        );
        let [height, width] = get_shape(&chunk.padded_pixels);
        require!(
            [pixels.image.height(), pixels.image.width()] == [height, width]
                && (pixels.valid_mask).is_none_or(|mask| mask.len() == height * width),
            "the pixels and the mask must have the chunk's size, {width}×{height}"
        );
        Ok(())
    }

    fn store_cell_features(&mut self, chunk: &Chunk, pixels: MaskedImage) {
        let (cells, padded_cells) = (to_cells(&chunk.core_blocks), to_cells(&chunk.padded_blocks));
        let (shape, core) = (
            get_shape(&padded_cells),
            make_relative(&cells, &padded_cells),
        );
        let appearance: Vec<_> = compute_appearance_features(pixels.image, shape)
            .into_iter()
            .map(|features| features.map(f16::from_f32))
            .collect();
        let fractions = compute_valid_fractions(pixels, shape);
        let row_length = self.block_shape[1] * CELLS_PER_BLOCK;
        let core_appearance = crop_extent(&appearance, shape[1], &core);
        paste_extent(
            &mut self.cell_appearance,
            row_length,
            &cells,
            &core_appearance,
        );
        let core_fractions = crop_extent(&fractions, shape[1], &core);
        paste_extent(
            &mut self.cell_valid_fractions,
            row_length,
            &cells,
            &core_fractions,
        );
    }

    /// Lists the windows that start in `blocks`. The last along each axis ignores `stride`.
    fn list_windows(&self, blocks: &Extent) -> Vec<WindowPosition> {
        let mut positions = vec![];
        for row in blocks[0].clone() {
            for column in blocks[1].clone() {
                for (kind, (side, _)) in WINDOW_KINDS.into_iter().enumerate() {
                    let block = [row, column];
                    let is_sampled = |axis: usize| {
                        let (start, last) = (block[axis], self.block_shape[axis] - side);
                        start == last || start < last && start.is_multiple_of(self.settings.stride)
                    };
                    if is_sampled(0) && is_sampled(1) {
                        positions.push(WindowPosition { kind, block });
                    }
                }
            }
        }
        positions
    }

    /// Returns a window's pixels. A full window is exactly one tile, centred on its blocks.
    fn locate_window(&self, position: WindowPosition) -> Extent {
        let (side, tile_size) = (WINDOW_KINDS[position.kind].0, self.settings.tile_size);
        [0, 1].map(|axis| {
            let (edges, block) = (&self.block_edges[axis], position.block[axis]);
            let (start, end) = (edges[block], edges[block + side]);
            if !position.is_full() {
                return start..end;
            }
            let max_start = edges[edges.len() - 1] - tile_size;
            let start = ((start + end).saturating_sub(tile_size) / 2).min(max_start);
            start..start + tile_size
        })
    }

    /// Returns a window's weight and model input, or `None` if too little of it has data: a full
    /// window needs more than a quarter of its pixels, and a smaller one needs any.
    fn prepare_window(
        &self,
        model: &SceneModel,
        chunk: &Chunk,
        pixels: MaskedImage,
        position: WindowPosition,
    ) -> Result<Option<(f16, Photo)>> {
        let extent = make_relative(&self.locate_window(position), &chunk.padded_pixels);
        let ([height, width], image) = (get_shape(&extent), pixels.image);
        let mask = (pixels.valid_mask).map(|mask| crop_extent(mask, image.width(), &extent));
        let valid_count = mask.as_deref().map_or(height * width, count_valid);
        let valid_fraction = valid_count as f64 / (height * width) as f64;
        if valid_fraction <= if position.is_full() { 0.25 } else { 0.0 } {
            return Ok(None);
        }
        let ([rows, columns], channels) = (extent, image.channels());
        let byte_extent = [rows, columns.start * channels..columns.end * channels];
        let mut window = crop_extent(image.pixels(), image.width() * channels, &byte_extent);
        if let Some(mask) = mask.filter(|_| valid_count < height * width) {
            fill_invalid_pixels(&mut window, mask, width, channels);
        }
        let photo = if position.is_full() {
            model.prepare(ImageView::new(&window, width, height, channels)?)?
        } else {
            let mirrored = pad_by_mirroring(&window, width, channels);
            model.prepare(ImageView::new(&mirrored, 2 * width, 2 * height, channels)?)?
        };
        let coverage = self.settings.stride as f64 * valid_fraction;
        let weight = WINDOW_KINDS[position.kind].1 * (coverage * coverage);
        Ok(Some((round_to_f16(weight.max(MIN_WEIGHT)), photo)))
    }

    fn store_window(&mut self, window: ClassifiedWindow) {
        let WindowPosition { kind, block } = window.position;
        let index = block[0] * self.block_shape[1] + block[1];
        self.window_weights[kind][index] = window.weight;
        self.window_scores[kind][index * self.class_count..][..self.class_count]
            .copy_from_slice(&window.scores);
        if window.position.is_full() {
            self.full_window_count += 1;
            self.ood_window_count += usize::from(window.is_ood);
        }
    }

    /// Returns the labels of the cells of `blocks`, from the windows that lie inside it.
    fn unmix_blocks(&self, blocks: &Extent) -> Result<LabelGrid> {
        let [rows, columns] = blocks;
        let (mut placements, mut scores) = (vec![], vec![]);
        for (kind, (side, _)) in WINDOW_KINDS.into_iter().enumerate() {
            for row in rows.start..=rows.end - side {
                for column in columns.start..=columns.end - side {
                    let index = row * self.block_shape[1] + column;
                    let weight = self.window_weights[kind][index].to_f32();
                    if weight > 0.0 {
                        let window = [row..row + side, column..column + side];
                        placements.push((to_cells(&make_relative(&window, blocks)), weight));
                        let stored = &self.window_scores[kind][index * self.class_count..];
                        scores.extend(
                            stored[..self.class_count]
                                .iter()
                                .map(|&score| score.to_f32()),
                        );
                    }
                }
            }
        }
        let windows: Vec<_> = (placements.into_iter())
            .zip(scores.chunks_exact(self.class_count))
            .map(|(([rows, columns], weight), scores)| ScoredWindow {
                rows,
                columns,
                weight,
                scores,
            })
            .collect();
        let (cells, row_length) = (to_cells(blocks), self.block_shape[1] * CELLS_PER_BLOCK);
        let appearance: Vec<_> = crop_extent(&self.cell_appearance, row_length, &cells)
            .into_iter()
            .map(|features| features.map(f16::to_f32))
            .collect();
        let fractions: Vec<_> = crop_extent(&self.cell_valid_fractions, row_length, &cells)
            .into_iter()
            .map(f16::to_f32)
            .collect();
        let shape = get_shape(&cells);
        Ok(unmix_scores(
            &windows,
            &appearance,
            &fractions,
            shape,
            self.class_count,
        )?)
    }
}

impl WindowPosition {
    /// Whether the window is a whole tile.
    fn is_full(self) -> bool {
        WINDOW_KINDS[self.kind].0 == BLOCKS_PER_TILE
    }
}

impl ClassifiedWindow {
    fn new(position: WindowPosition, weight: f16, answer: Answer) -> Self {
        let log_probabilities: Vec<_> = (answer.probabilities.iter())
            .map(|probability| probability.max(MIN_PROBABILITY).ln())
            .collect();
        let mean = log_probabilities.iter().sum::<f64>() / log_probabilities.len() as f64;
        Self {
            position,
            weight,
            scores: (log_probabilities.iter())
                .map(|score| round_to_f16(score - mean))
                .collect(),
            is_ood: matches!(answer.doubt, Some(Doubt::Unfamiliar | Doubt::NoClass)),
        }
    }
}

/// Returns the `count + 1` rounded boundaries of `count` equal parts of `0..length`.
fn divide_evenly(length: usize, count: usize) -> Vec<usize> {
    let step = length as f64 / count as f64;
    (0..=count)
        .map(|index| (index as f64 * step).round_ties_even() as usize)
        .collect()
}

fn get_shape(extent: &Extent) -> [usize; 2] {
    [extent[0].len(), extent[1].len()]
}

fn to_cells(blocks: &Extent) -> Extent {
    (blocks.each_ref()).map(|range| range.start * CELLS_PER_BLOCK..range.end * CELLS_PER_BLOCK)
}

/// Returns `inner` in coordinates whose origin is the top-left corner of `outer`.
fn make_relative(inner: &Extent, outer: &Extent) -> Extent {
    [0, 1].map(|axis| inner[axis].start - outer[axis].start..inner[axis].end - outer[axis].start)
}

/// Copies an extent out of the row-major `values`.
fn crop_extent<T: Copy>(values: &[T], row_length: usize, [rows, columns]: &Extent) -> Vec<T> {
    let mut cropped = Vec::with_capacity(rows.len() * columns.len());
    for row in rows.clone() {
        cropped.extend_from_slice(&values[row * row_length..][..row_length][columns.clone()]);
    }
    cropped
}

/// Copies `source` into an extent of the row-major `target`.
fn paste_extent<T: Copy>(
    target: &mut [T],
    row_length: usize,
    [rows, columns]: &Extent,
    source: &[T],
) {
    for (row, values) in rows.clone().zip(source.chunks_exact(columns.len())) {
        target[row * row_length..][columns.clone()].copy_from_slice(values);
    }
}

fn crop_grid(grid: &LabelGrid, cells: &Extent) -> LabelGrid {
    LabelGrid {
        labels: crop_extent(&grid.labels, grid.shape[1], cells),
        margins: crop_extent(&grid.margins, grid.shape[1], cells),
        shape: get_shape(cells),
    }
}

fn count_valid(mask: &[bool]) -> usize {
    mask.iter()
        .map(|&is_valid| u32::from(is_valid))
        .sum::<u32>() as usize
}

/// Returns the fraction of valid pixels in each cell of a grid over `pixels`.
fn compute_valid_fractions(pixels: MaskedImage, [row_count, column_count]: [usize; 2]) -> Vec<f16> {
    let Some(mask) = pixels.valid_mask else {
        return vec![f16::ONE; row_count * column_count];
    };
    let (height, width) = (pixels.image.height(), pixels.image.width());
    let mut fractions = Vec::with_capacity(row_count * column_count);
    let mut column_counts = vec![0u32; width];
    for row in 0..row_count {
        let (top, bottom) = (row * height / row_count, (row + 1) * height / row_count);
        column_counts.fill(0);
        for mask_row in mask[top * width..bottom * width].chunks_exact(width) {
            for (count, &is_valid) in column_counts.iter_mut().zip(mask_row) {
                *count += u32::from(is_valid);
            }
        }
        for column in 0..column_count {
            let columns = column * width / column_count..(column + 1) * width / column_count;
            let area = (bottom - top) * columns.len();
            fractions.push(match column_counts[columns].iter().sum::<u32>() {
                0 => f16::ZERO,
                count => round_to_f16((f64::from(count) / area as f64).max(MIN_WEIGHT)),
            });
        }
    }
    fractions
}

/// Replaces each invalid pixel by its reflection in the window's vertical axis, horizontal axis or
/// centre, or else by the mean, because the model would respond to the edge of a black area.
/// `mask` must have a valid pixel.
fn fill_invalid_pixels(window: &mut [u8], mut mask: Vec<bool>, width: usize, channels: usize) {
    let height = mask.len() / width;
    for (flip_x, flip_y) in [(true, false), (false, true), (true, true)] {
        for y in 0..height {
            let source_y = if flip_y { height - 1 - y } else { y };
            for x in 0..width {
                let source_x = if flip_x { width - 1 - x } else { x };
                let (target, source) = (y * width + x, source_y * width + source_x);
                if !mask[target] && mask[source] {
                    mask[target] = true;
                    for channel in 0..channels {
                        window[target * channels + channel] = window[source * channels + channel];
                    }
                }
            }
        }
    }
    let valid_count = count_valid(&mask);
    if valid_count == mask.len() {
        return;
    }
    for channel in 0..channels {
        let values = window[channel..].iter().step_by(channels).zip(&mask);
        let sum: usize = values
            .map(|(&value, &is_valid)| usize::from(value) * usize::from(is_valid))
            .sum();
        let mean = (sum / valid_count) as u8;
        for (value, &is_valid) in window[channel..].iter_mut().step_by(channels).zip(&mask) {
            *value = if is_valid { *value } else { mean };
        }
    }
}

/// Doubles the width and height of `window`, by reflecting it in its right and bottom edges.
fn pad_by_mirroring(window: &[u8], width: usize, channels: usize) -> Vec<u8> {
    fn reverse_pixels<const CHANNELS: usize>(row: &mut [u8]) {
        row.as_chunks_mut::<CHANNELS>().0.reverse();
    }
    let row_length = width * channels;
    let mut padded = Vec::with_capacity(4 * window.len());
    for row in window.chunks_exact(row_length) {
        padded.extend_from_slice(row);
        let start = padded.len();
        padded.extend_from_slice(row);
        match channels {
            1 => reverse_pixels::<1>(&mut padded[start..]),
            _ => reverse_pixels::<3>(&mut padded[start..]),
        }
    }
    for start in (0..padded.len()).step_by(2 * row_length).rev() {
        padded.extend_from_within(start..start + 2 * row_length);
    }
    padded
}

/// Rounds to the nearest f16 on every CPU. `f16::from_f64` rounds twice on some, so this first
/// rounds to an odd f32, which makes the second rounding exact.
fn round_to_f16(value: f64) -> f16 {
    const DISCARDED_BITS: u64 = (1 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS)) - 1;
    let is_inexact = value.to_bits() & DISCARDED_BITS != 0;
    let truncated = f64::from_bits(value.to_bits() & !DISCARDED_BITS) as f32;
    f16::from_f32(f32::from_bits(truncated.to_bits() | u32::from(is_inexact)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: TilingSettings = TilingSettings {
        tile_size: 64,
        stride: 2,
        chunk_area: 150_000,
        unmixing_size: 64,
    };

    #[test]
    fn round_to_f16_breaks_near_ties_by_the_discarded_bits() {
        let tie = 1.0 + 2f64.powi(-11);
        assert_eq!(round_to_f16(tie), f16::ONE);
        assert_eq!(round_to_f16(tie + 1e-12).to_f64(), 1.0 + 2f64.powi(-10));
        assert_eq!(round_to_f16(-tie + 1e-12), -f16::ONE);
    }

    #[test]
    fn pad_by_mirroring_repeats_the_edge_pixels() {
        let padded = pad_by_mirroring(&[1, 2, 3, 4], 2, 1);
        assert_eq!(padded, [1, 2, 2, 1, 3, 4, 4, 3, 3, 4, 4, 3, 1, 2, 2, 1]);
        let padded = pad_by_mirroring(&[1, 2, 3, 4, 5, 6], 2, 3);
        assert_eq!(padded, [1, 2, 3, 4, 5, 6, 4, 5, 6, 1, 2, 3].repeat(2));
    }

    #[test]
    fn fill_invalid_pixels_uses_reflections_and_then_the_mean() {
        let mut window = [10, 40, 0, 0, 0, 0, 0, 0, 0];
        let mask = window.iter().map(|&value| value > 0).collect();
        fill_invalid_pixels(&mut window, mask, 3, 1);
        assert_eq!(window, [10, 40, 10, 20, 20, 20, 10, 40, 10]);
    }

    #[test]
    fn chunks_partition_the_mosaic_and_contain_their_windows() {
        for (shape, tile_size) in [([71, 900], 64), ([333, 517], 17), ([16, 18], 16)] {
            let settings = TilingSettings {
                tile_size,
                ..SETTINGS
            };
            let segmenter = MosaicSegmenter::new(shape, 3, settings).unwrap();
            for chunks in [segmenter.plan_classification(), segmenter.plan_labelling()] {
                let areas = chunks.iter().map(|chunk| get_shape(&chunk.core_pixels));
                let total_area: usize = areas.map(|[height, width]| height * width).sum();
                assert_eq!(total_area, shape[0] * shape[1]);
            }
            for chunk in segmenter.plan_classification() {
                for position in segmenter.list_windows(&chunk.core_blocks) {
                    let window = segmenter.locate_window(position);
                    for (inner, outer) in window.iter().zip(&chunk.padded_pixels) {
                        assert!(outer.start <= inner.start && inner.end <= outer.end);
                    }
                }
            }
        }
    }

    #[test]
    fn segment_tile_labels_valid_pixels_and_marks_invalid_ones() {
        let path = "../../tests/compatibility/formats/1/default.veduta";
        let model = SceneModel::open(path).unwrap();
        let (width, height) = (150, 100);
        let compute_colour = |index: usize| match index % width / 8 % 2 {
            0 => [170, 136, 102],
            _ => [70, 56, 42],
        };
        let bytes: Vec<u8> = (0..width * height).flat_map(compute_colour).collect();
        let mask: Vec<_> = (0..width * height)
            .map(|index| index / width >= 9)
            .collect();
        let pixels = MaskedImage {
            image: ImageView::new(&bytes, width, height, 3).unwrap(),
            valid_mask: Some(&mask),
        };
        let settings = TilingSettings {
            tile_size: 90,
            ..SETTINGS
        };
        let result = segment_tile(&model, None, pixels, settings).unwrap();
        assert_eq!(result.labels.len(), mask.len());
        for (&label, &is_valid) in result.labels.iter().zip(&mask) {
            match is_valid {
                true => assert_eq!(model.classes()[usize::from(label)], "bars"),
                false => assert_eq!(label, UNKNOWN_LABEL),
            }
        }
    }
}
