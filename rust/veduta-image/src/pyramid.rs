//! Image pyramids: a photo at its working size, and at smaller scales.
//!
//! Nothing is cropped. Sides are rounded to a multiple of the cell size, and a side too short for a
//! window is stretched, so the aspect ratio changes slightly; grids have a scale for each axis.

use veduta_kernels::{Result, require};

use crate::{Image, ImageView};

/// The multiple to which the first level's sides are rounded, and their minimum.
const SIDE_CONSTRAINTS: [f64; 2] = [8.0, 64.0];
/// The same with `halving`. After two halvings, a side is still a multiple of the cell size, and
/// fits a window.
const HALVING_SIDE_CONSTRAINTS: [f64; 2] = [16.0, 96.0];

/// The sizes of a pyramid's levels.
#[derive(Clone, Copy, Debug)]
pub struct PyramidShape {
    /// The number of pixels in the first level.
    pub area: usize,
    /// Whether photos smaller than `area` are enlarged to it.
    pub enlarge: bool,
    /// The number of levels.
    pub level_count: usize,
    /// The number of levels per halving of the side length.
    pub per_octave: usize,
    /// Whether each level is the 2×2 means of the previous one, which is faster than resampling.
    pub halving: bool,
    /// Whether the levels keep their colour, rather than luma alone.
    pub colour: bool,
}

/// The levels of one photo, largest first.
pub struct Pyramid {
    base: Image,
    levels: Vec<Image>,
    halving: bool,
}

impl Pyramid {
    /// Resamples `photo` to each level of `shape`.
    pub fn new(photo: ImageView, shape: PyramidShape) -> Result<Self> {
        require!(
            (4096..=1 << 24).contains(&shape.area)
                && (1..=32).contains(&shape.level_count)
                && shape.per_octave > 0,
            "a pyramid has 4,096 to 16 million pixels and 1 to 32 levels, not {shape:?}"
        );
        require!(
            !shape.halving || shape.per_octave == 1,
            "halving requires per_octave to be 1"
        );
        let [multiple, min_side] = if shape.halving {
            HALVING_SIDE_CONSTRAINTS
        } else {
            SIDE_CONSTRAINTS
        };
        let (width, height) = (photo.width() as f64, photo.height() as f64);
        let area = shape.area as f64;
        let scale =
            (area / (width * height))
                .sqrt()
                .min(if shape.enlarge { f64::MAX } else { 1.0 });
        let compute_side = |length: f64, level: usize| {
            let base_length = (length * scale).min(area / min_side).max(min_side);
            let length = base_length * (-(level as f64) / shape.per_octave as f64).exp2();
            ((length / multiple).round().max(1.0) * multiple) as usize
        };
        let base = photo.resize(compute_side(width, 0), compute_side(height, 0));
        let mut levels = vec![if shape.colour {
            base.clone()
        } else {
            base.view().to_luma()
        }];
        for level in 1..shape.level_count {
            let source = levels[level - 1].view();
            levels.push(match shape.halving {
                true => source.halve(),
                false => source.resize(compute_side(width, level), compute_side(height, level)),
            });
        }
        Ok(Self {
            base,
            levels,
            halving: shape.halving,
        })
    }

    /// The first level, with all the channels of the photo.
    pub fn base(&self) -> ImageView<'_> {
        self.base.view()
    }

    /// Returns level `index` with all the channels of the photo.
    pub fn compute_colour_level(&self, index: usize) -> Result<Image> {
        let level = self.level(index)?;
        Ok(match self.halving && index > 0 {
            true => (1..index).fold(self.base().halve(), |image, _| image.view().halve()),
            false => self.base().resize(level.width(), level.height()),
        })
    }

    /// Level `index`, or an error if it is out of range.
    pub fn level(&self, index: usize) -> Result<ImageView<'_>> {
        require!(
            index < self.levels.len(),
            "level {index} is out of range for a pyramid of {} levels",
            self.levels.len()
        );
        Ok(self.levels[index].view())
    }
}
