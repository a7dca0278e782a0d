//! A preprocessed photo: its pyramid, and a cache of the feature maps that encoders share.

use std::sync::{Arc, Mutex};

use veduta_fingerprint::{FINGERPRINT_SIDE, compute_fingerprint};
use veduta_image::sectors::{self, GRADIENT_BINS, HsvBins};
use veduta_image::{
    CellGrid, Image, ImageView, Pyramid, PyramidShape, WindowShape, Windows, cells, hog,
};
use veduta_kernels::require;
use veduta_mixture::HistogramPart;

use crate::schema::{Cells, PixelKind, Preprocessing, Sectors};
use crate::{Error, Result};

/// Ignored regions become mid-grey, which is the same in every photo.
const BLANK_GREY_LEVEL: u8 = 128;
/// A finer grid would have sectors of one or two pixels.
const MAX_SECTORS_PER_SIDE: usize = 256;
/// This limit and the next bound the memory that a model file can make a photo allocate.
const MAX_LEVEL_COUNT: usize = 32;
const MAX_NETWORK_SIDE: u16 = 4096;

/// A network's last feature map, by row, column and channel. It covers the whole photo.
pub struct FeatureMap {
    /// The raw activations.
    pub values: Vec<f32>,
    /// Rows, columns and channels.
    pub shape: [usize; 3],
}

/// Runs the pretrained networks that a model names. This crate runs none itself.
///
/// Each network runs at most once per photo, and not at all if an earlier stage predicts.
/// [`schema::Network`](crate::schema::Network) has each one's graph, and how to scale its input.
pub trait Networks: Send + Sync {
    /// Returns the feature map of `input`, which already has the network's size, and may be grey.
    fn run(&self, name: &str, input: ImageView) -> Result<FeatureMap>;
}

/// A photo's pyramid. [`SceneModel::prepare`](crate::SceneModel::prepare) creates one.
pub struct Photo {
    pyramid: Pyramid,
    network_input: Option<Image>,
    networks: Option<Arc<dyn Networks>>,
    grids: Mutex<Vec<(CacheKey, Arc<[CellGrid]>)>>,
}

#[derive(PartialEq)]
enum CacheKey {
    Cells(Cells),
    Histograms(Sectors),
}

impl Photo {
    /// Prepares upright sRGB or grey pixels.
    pub fn new(image: ImageView, preprocessing: &Preprocessing) -> Result<Self> {
        let Preprocessing {
            area,
            enlarge,
            levels,
            per_octave,
            halving,
            colour_gradients,
            grey,
            network_input,
            ref ignore,
            ..
        } = *preprocessing;
        let mut modified_image = (grey && image.channels() > 1).then(|| image.to_luma());
        for &region in ignore {
            modified_image
                .get_or_insert_with(|| image.to_image())
                .fill_box(region, BLANK_GREY_LEVEL);
        }
        let shape = PyramidShape {
            area,
            enlarge,
            level_count: levels,
            per_octave,
            halving,
            colour: colour_gradients,
        };
        let image = modified_image.as_ref().map_or(image, |image| image.view());
        network_input.map(validate_network_size).transpose()?;
        Ok(Self {
            pyramid: Pyramid::new(image, shape)?,
            network_input: network_input
                .map(|[width, height]| image.resize(width.into(), height.into())),
            networks: None,
            grids: Mutex::default(),
        })
    }

    /// Returns the photo with `networks` as the provider of its network feature maps.
    pub fn with_networks(self, networks: Arc<dyn Networks>) -> Self {
        Self {
            networks: Some(networks),
            ..self
        }
    }

    /// The pixels at the working size.
    pub fn pixels(&self) -> ImageView<'_> {
        self.pyramid.base()
    }

    /// Returns the large-scale structure in grey levels: the square root of the autocovariance at
    /// a lag of an eighth of the photo. It is near zero for blank photos and for noise.
    pub fn measure_structure(&self) -> Result<f32> {
        const LAG: usize = FINGERPRINT_SIDE / 8;
        let image = self.pixels();
        let block_means =
            compute_fingerprint(image.pixels(), image.width(), image.channels())?.map(f32::from);
        let mean = block_means.iter().sum::<f32>() / block_means.len() as f32;
        let (centred, mut sum) = (block_means.map(|value| value - mean), 0.0);
        for line in 0..FINGERPRINT_SIDE {
            for position in LAG..FINGERPRINT_SIDE {
                sum += centred[line * FINGERPRINT_SIDE + position]
                    * centred[line * FINGERPRINT_SIDE + position - LAG];
                sum += centred[position * FINGERPRINT_SIDE + line]
                    * centred[(position - LAG) * FINGERPRINT_SIDE + line];
            }
        }
        Ok((sum.abs() / (2 * FINGERPRINT_SIDE * (FINGERPRINT_SIDE - LAG)) as f32).sqrt())
    }

    /// Returns the grids of the feature map `cells`, which are computed on first use.
    pub fn get_grids(&self, cells: &Cells) -> Result<Arc<[CellGrid]>> {
        cells.validate()?;
        self.get_or_compute(CacheKey::Cells(cells.clone()), || match *cells {
            Cells::Pixels {
                kind,
                ref levels,
                cell_size,
                noise,
            } => levels
                .iter()
                .map(|&level| self.compute_pixel_cells(kind, level, cell_size, noise))
                .collect(),
            Cells::Sectors(ref sectors) => {
                Ok([self.get_histograms(sectors)?[0].map(f32::sqrt)].into())
            }
            Cells::Network { ref name, size } => {
                Ok([self.compute_network_cells(name, size)?].into())
            }
        })
    }

    /// [`Self::get_grids`] for a feature map that must have exactly one grid.
    pub fn get_single_grid(&self, cells: &Cells) -> Result<Arc<[CellGrid; 1]>> {
        self.get_grids(cells)?
            .try_into()
            .map_err(|_| Error::invalid("expected a feature map with exactly one grid"))
    }

    /// Returns the histograms of `sectors`, before their square roots are taken.
    pub fn get_histograms(&self, sectors: &Sectors) -> Result<Arc<[CellGrid]>> {
        let Sectors {
            side,
            bins,
            colour_weight,
            ref texture_levels,
        } = *sectors;
        require!(
            side <= MAX_SECTORS_PER_SIDE && (0.0..1e6).contains(&colour_weight),
            "side ({side}) or colour_weight ({colour_weight}) is out of range"
        );
        validate_levels(texture_levels)?;
        self.get_or_compute(CacheKey::Histograms(sectors.clone()), || {
            let bins = HsvBins::new(bins)?;
            Ok([sectors::compute_colour_texture_histograms(
                &self.pyramid,
                [side; 2],
                bins,
                colour_weight,
                texture_levels,
            )?]
            .into())
        })
    }

    /// Returns the sliding windows of `shape` over the feature map `cells`.
    pub fn extract_windows(&self, cells: &Cells, shape: WindowShape) -> Result<Windows> {
        Ok(Windows::new(&self.get_grids(cells)?, shape)?)
    }

    /// Drops the cached grids, except those from a network, which are expensive to recompute.
    pub fn release_grids(&self) {
        self.lock_cache()
            .retain(|(key, _)| matches!(key, CacheKey::Cells(Cells::Network { .. })));
    }

    fn lock_cache(&self) -> std::sync::MutexGuard<'_, Vec<(CacheKey, Arc<[CellGrid]>)>> {
        self.grids
            .lock()
            .expect("nothing is computed under the lock")
    }

    fn get_or_compute(
        &self,
        key: CacheKey,
        compute: impl FnOnce() -> Result<Arc<[CellGrid]>>,
    ) -> Result<Arc<[CellGrid]>> {
        if let Some((_, grids)) = self
            .lock_cache()
            .iter()
            .find(|(cached_key, _)| *cached_key == key)
        {
            return Ok(grids.clone());
        }
        let grids = compute()?;
        self.lock_cache().push((key, grids.clone()));
        Ok(grids)
    }

    fn compute_pixel_cells(
        &self,
        kind: PixelKind,
        level: usize,
        cell_size: usize,
        noise: f32,
    ) -> Result<CellGrid> {
        let image = self.pyramid.level(level)?;
        let compute_colour_image = || self.pyramid.compute_colour_level(level);
        Ok(match kind {
            PixelKind::Hog => hog::compute_damped_hog(image, cell_size, noise)?,
            PixelKind::Gradients => cells::compute_gradient_cells(image),
            PixelKind::Ridges => cells::compute_ridge_cells(image),
            PixelKind::Patterns => cells::compute_pattern_cells(image),
            PixelKind::Colours => cells::compute_colour_cells(compute_colour_image()?.view()),
            PixelKind::ColourGradients => {
                cells::compute_colour_gradient_cells(compute_colour_image()?.view())
            }
        })
    }

    fn compute_network_cells(&self, name: &str, [width, height]: [u16; 2]) -> Result<CellGrid> {
        let build_error = || {
            Error::invalid(format!(
                "the model needs the network {name}: use Photo::with_networks"
            ))
        };
        let networks = self.networks.as_ref().ok_or_else(build_error)?;
        let source = self
            .network_input
            .as_ref()
            .map_or(self.pixels(), Image::view);
        let input = source.resize(width.into(), height.into());
        let FeatureMap { mut values, shape } = networks.run(name, input.view())?;
        // Signed square roots keep a few large activations from dominating the rest.
        values
            .iter_mut()
            .for_each(|value| *value = value.abs().sqrt().copysign(*value));
        Ok(CellGrid::new(
            values,
            shape,
            [0.0; 2],
            [1.0 / shape[1] as f32, 1.0 / shape[0] as f32],
        )?)
    }
}

fn validate_network_size(size: [u16; 2]) -> Result<()> {
    require!(
        size.iter()
            .all(|side| (1..=MAX_NETWORK_SIDE).contains(side)),
        "a network's input has 1 to {MAX_NETWORK_SIDE} pixels a side, not {size:?}"
    );
    Ok(())
}

fn validate_levels(levels: &[usize]) -> Result<()> {
    require!(
        levels.len() <= MAX_LEVEL_COUNT,
        "cells come from at most {MAX_LEVEL_COUNT} levels, not {}",
        levels.len()
    );
    Ok(())
}

impl Cells {
    /// Fails if this feature map would take too much memory.
    pub(crate) fn validate(&self) -> Result<()> {
        match self {
            Self::Pixels { levels, .. } => validate_levels(levels),
            Self::Sectors(sectors) => validate_levels(&sectors.texture_levels),
            Self::Network { size, .. } => validate_network_size(*size),
        }
    }

    /// Returns the sector settings, or an error for any other kind of feature map.
    pub fn as_sectors(&self) -> Result<&Sectors> {
        match self {
            Self::Sectors(sectors) => Ok(sectors),
            _ => Err(Error::invalid("this encoder reads histograms of sectors")),
        }
    }
}

impl Sectors {
    /// Returns the bin ranges of the hue, saturation and value histograms, then of the gradients'.
    pub fn list_histogram_parts(&self) -> Vec<HistogramPart> {
        let colours = self
            .bins
            .iter()
            .map(|&bins| (bins, self.colour_weight / 3.0));
        let textures = self.texture_levels.iter().map(|_| (GRADIENT_BINS, 1.0));
        let append_part = |end: &mut usize, (bins, total): (usize, f32)| {
            let start = std::mem::replace(end, end.saturating_add(bins));
            Some(HistogramPart {
                bins: start..*end,
                total,
            })
        };
        colours.chain(textures).scan(0, append_part).collect()
    }
}
