//! The numbers that a card reports about itself, where they are to be another card's.

use bareverbs::layout::{Layout, Value};

use crate::{CardSpec, Error};

/// One number that a card reports, for [`CardSpec::figures`].
///
/// Its name is a layout's and a field's, as `bareverbs decode` shows them. [`Model::figures`](crate::Model::figures)
/// lists those that a model takes.
///
/// ```
/// use bareverbs_model::{CardSpec, Fabric, Figure, Model};
///
/// const SMALL: &[Figure] = &[Figure::new("QueryDevice.LOG_MAX_CQ_SIZE", 10)];
/// let device = Fabric::new().add(CardSpec::new(Model::Mlx4).figures(SMALL))?.open()?;
/// assert_eq!(device.info().limits.cq_capacity, 1023);
/// # Ok::<(), bareverbs_model::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Figure {
    name: &'static str,
    value: u64,
}

impl Figure {
    /// The name of the PCI device number, which every model takes.
    pub const DEVICE: &str = "DEVICE";
    /// The name of the pages that mlx4 and mthca ask for, to keep their map of context memory.
    pub const AUXILIARY_PAGES: &str = "AUXILIARY_PAGES";

    /// A flag's value is 0 or 1.
    pub const fn new(name: &'static str, value: u64) -> Self {
        Self { name, value }
    }

    /// Its name.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// Its value.
    pub const fn value(self) -> u64 {
        self.value
    }
}

/// Lists the figures that a model takes, each at its largest value.
macro_rules! figures {
    ($($other:ident,)* $([$layout:ident: $($field:ident)+])*) => {
        &[
            $($crate::Figure::new($crate::Figure::$other, u16::MAX as u64),)*
            $($($crate::Figure::new(
                concat!(stringify!($layout), ".", stringify!($field)),
                $layout::$field.max(),
            ),)+)*
        ]
    };
}
pub(crate) use figures;

impl CardSpec {
    /// Refuses a figure that is not among those that its model `takes`.
    pub(crate) fn check_figures(&self, takes: &[Figure]) -> Result<(), Error> {
        self.figures.iter().try_for_each(|&Figure { name, value }| {
            match takes.iter().find(|it| it.name == name) {
                None => Err(Error::UnknownFigure(name)),
                Some(most) if value > most.value => {
                    Err(Error::Figure { name, value, limit: most.value })
                }
                Some(_) => Ok(()),
            }
        })
    }

    /// A figure that is in no layout.
    pub(crate) fn figure(&self, name: &str) -> Option<u16> {
        self.figures.iter().rfind(|it| it.name == name).map(|it| it.value as u16)
    }

    /// The model's `answer`, with this card's figures in place of its own.
    pub(crate) fn adjusted<L: Layout>(&self, mut answer: L) -> L {
        for Figure { name, value } in self.figures {
            let field = name.split_once('.').filter(|it| it.0 == L::NAME).map(|it| it.1);
            if let Some(field) = L::SCHEMA.fields.iter().find(|it| Some(it.name) == field) {
                value.write(answer.as_mut(), field.place, L::ORDER);
            }
        }
        answer
    }
}
