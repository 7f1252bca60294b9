"""The pictures of a request. It must carry them: no address is fetched, and no path opened."""

from typing import Any

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.turns import Conversation
from wenxin_appzoo.data.fields import Field
from wenxin_appzoo.data.images.field import ImageCell
from wenxin_appzoo.data.images.sources import is_data_url
from wenxin_appzoo.serving.errors import ApiError
from wenxin_appzoo.serving.options import Limits


class PictureGate:
    def __init__(self, field: Field, assets: Assets, limits: Limits) -> None:
        self._field, self._assets, self._limits = field, assets, limits

    def opened(self, conversation: Conversation, body_bytes: int) -> Conversation:
        """Measured but not decoded, so that a request which is refused has cost little."""
        limits, sources = self._limits, conversation.pictures
        if self._assets.images and not all(map(is_data_url, sources)):
            raise ValueError(
                "this server fetches no address and opens no path; send each picture as a data "
                "URL, such as data:image/png;base64,..."
            )
        if body_bytes - sum(len(str(source)) for source in sources) > limits.max_body_kb << 10:
            message = f"Without its pictures, the body is over {limits.max_body_kb} KB."
            raise ApiError(413, f"{message} Send less at once.")
        conversation = conversation.with_pictures(
            lambda source: self._field.parse(ImageCell(source), self._assets)
        )
        if sum(each.area for each in conversation.pictures) > limits.max_megapixels * 10**6:
            raise ValueError(
                f"the pictures have more than {limits.max_megapixels} million pixels together; "
                "scale them down"
            )
        return conversation


def require_plain_pictures(content: Any) -> None:
    """The model's limits decide a picture's size, so `detail` could only be ignored."""
    for part in content if isinstance(content, list) else ():
        address = part.get("image_url") if isinstance(part, dict) else None
        if isinstance(address, dict) and address.get("detail") not in (None, "auto", "high"):
            raise ValueError("a picture's 'detail' cannot be lowered; scale the picture down")
