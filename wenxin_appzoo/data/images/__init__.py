"""Pictures in conversations."""

from wenxin_appzoo.data.images.batches import image_columns, images_of
from wenxin_appzoo.data.images.settings import ImageSettings

__all__ = ["ImageSettings", "image_columns", "images_of"]
